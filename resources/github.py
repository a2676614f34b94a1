"""The workflows that write the table, through GitHub's API."""

import base64
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote

import msgspec
import yaml

from fill_assets.environment import variable
from fill_assets.errors import Refused
from fill_assets.storage.http import JsonApi, wait_until_none

GROUP = "comments-catalog-write"


@dataclass(frozen=True)
class Workflow:
    id: int
    path: str
    state: str

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name


class _Workflows(msgspec.Struct):
    workflows: list[Workflow]


class _Run(msgspec.Struct):
    id: int
    status: str | None


class _Runs(msgspec.Struct):
    workflow_runs: list[_Run]


class _File(msgspec.Struct):
    content: str


class GitHub:
    def __init__(self, repository: str | None = None) -> None:
        self.repository = repository or variable("GITHUB_REPOSITORY") or "civictechdc/spicy-regs"
        self._url = f"{(variable('GITHUB_API_URL') or 'https://api.github.com').rstrip('/')}/repos/{self.repository}"
        self._api = JsonApi("GitHub's API", "GITHUB_TOKEN")

    def writers(self) -> list[Workflow]:
        """The workflows that join the group themselves, or call one that does."""
        documents = {workflow: self._document(workflow) for workflow in self._workflows()}
        found: list[Workflow] = []
        while more := [w for w, doc in documents.items() if w not in found and _writes(doc, {f.name for f in found})]:
            found += more
        return found

    def set_enabled(self, workflow: Workflow, enabled: bool) -> None:
        url = f"{self._url}/actions/workflows/{workflow.id}"
        if self.is_enabled(workflow) != enabled:
            self._api.call("PUT", f"{url}/{'enable' if enabled else 'disable'}")
        if self.is_enabled(workflow) != enabled:
            raise Refused(f"GitHub still shows {workflow.name} as {'disabled' if enabled else 'active'}. Rerun.")

    def is_enabled(self, workflow: Workflow) -> bool:
        answer = self._api.call("GET", f"{self._url}/actions/workflows/{workflow.id}")
        return self._api.parse(answer, Workflow).state == "active"

    def wait_until_idle(self, workflows: Collection[Workflow], say: Callable[[str], None]) -> None:
        """Runs are filtered here: a query per status can miss a run that changes status between two of them."""

        def busy() -> str | None:
            unfinished = []
            for workflow in workflows:
                answer = self._api.call("GET", f"{self._url}/actions/workflows/{workflow.id}/runs?per_page=100")
                runs = self._api.parse(answer, _Runs).workflow_runs
                unfinished += [f"{workflow.name} (run {r.id}, {r.status})" for r in runs if r.status != "completed"]
            return ", ".join(unfinished) or None

        wait_until_none(busy, say)

    def _workflows(self) -> list[Workflow]:
        found, url = [], f"{self._url}/actions/workflows?per_page=100"
        while url:
            answer = self._api.call("GET", url)
            found += self._api.parse(answer, _Workflows).workflows
            url = answer.links.get("next", {}).get("url", "")
        return found

    def _document(self, workflow: Workflow) -> object:
        """The workflow's file on the default branch. One that is not there, or does not parse, cannot run."""
        answer = self._api.call("GET", f"{self._url}/contents/{quote(workflow.path)}", missing_ok=True)
        try:
            return yaml.safe_load(base64.b64decode(self._api.parse(answer, _File).content)) if answer.ok else None
        except yaml.YAMLError:
            return None


def _writes(document: Any, writers: set[str]) -> bool:
    if not isinstance(document, dict) or not isinstance(document.get("jobs"), dict):
        return False
    jobs = [job for job in document["jobs"].values() if isinstance(job, dict)]
    joins = any(GROUP in str(level.get("concurrency")).lower() for level in (document, *jobs))
    return joins or any(PurePosixPath(str(job.get("uses")).partition("@")[0]).name in writers for job in jobs)


def require_writers(writers: Collection[Workflow], repository: str) -> None:
    if not writers:
        raise Refused(
            f"No other workflow of {repository} is in the group {GROUP}, so the lock would keep nobody out. "
            "Use the ETL's repository: a group does not span repositories."
        )
