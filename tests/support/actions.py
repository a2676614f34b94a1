"""Runs the workflow's own steps, read from its YAML, each job in a fresh directory."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import yaml

from tests.support.minio import REPOSITORY

WORKFLOW = yaml.safe_load((REPOSITORY / ".github/workflows/fill-comment-fields.yml").read_text())
INPUTS = WORKFLOW[True]["workflow_dispatch"]["inputs"]  # YAML reads the key `on` as true.
_SECRET = ("R2_", "SPICY_", "GITHUB_TOKEN", "FILL_ARCHIVE")


class _Context(SimpleNamespace):
    def __getattr__(self, name):
        return ""


@dataclass
class Run:
    id: int
    in_bash: str | None
    results: dict = field(default_factory=dict)
    log: str = ""
    summary: str = ""
    artifacts: dict = field(default_factory=dict)


class Actions:
    """Steps run in this process through `cli`, which is far quicker, but for the one named by `in_bash`."""

    def __init__(self, root, cli):
        self.root, self.cli, self.runs = root, cli, []
        self.secrets = dict(os.environ)

    def dispatch(self, fail_at=None, cancel=False, in_bash=None, before_step=lambda job, step: None, **inputs):
        """`fail_at` is (job, step name): that step fails unrun, and with `cancel` so does the run."""
        assert inputs.keys() <= INPUTS.keys()
        inputs = {name: spec.get("default", "") for name, spec in INPUTS.items()} | inputs
        run = Run(len(self.runs), in_bash)
        self.runs.append(run)
        cancelled = False
        for name, job in WORKFLOW["jobs"].items():
            needs = job.get("needs", [])
            sound = all(run.results[need] == "success" for need in ([needs] if isinstance(needs, str) else needs))
            run.results[name] = "skipped"
            if not self._holds(job, run, inputs, sound, cancelled):
                continue
            folder = self.root / f"run-{run.id}-{name}"
            folder.mkdir(parents=True)
            sound = True
            for step in job["steps"]:
                if self._holds(step, run, inputs, sound, cancelled):
                    before_step(name, step.get("name"))
                    struck = fail_at == (name, step.get("name"))
                    passed = not struck and self._step(job, step, run, inputs, folder)
                    sound &= passed or step.get("continue-on-error", False)
                    cancelled |= struck and cancel
            run.results[name] = "success" if sound else "failure"
            if (folder / "summary.md").exists():
                run.summary += (folder / "summary.md").read_text()
        return run

    def _holds(self, part, run, inputs, sound, cancelled):
        condition = str(part.get("if", "true")).removeprefix("${{").removesuffix("}}")
        overrides_status = "always()" in condition or "cancelled()" in condition
        return (overrides_status or (sound and not cancelled)) and self._value(condition, run, inputs, cancelled)

    def _value(self, expression, run, inputs, cancelled=False):
        python = re.sub(r"!(?!=)", " not ", expression.replace("&&", " and ").replace("||", " or "))
        names = {
            "true": True,
            "always": lambda: True,
            "cancelled": lambda: cancelled,
            "toJSON": lambda context: json.dumps(vars(context)),
            "inputs": _Context(**inputs),
            "secrets": _Context(**self.secrets),
            "vars": _Context(R2_MAINTENANCE_URL=self.secrets["R2_MAINTENANCE_URL"]),
            "github": _Context(run_id=run.id, token=self.secrets["GITHUB_TOKEN"]),
            "needs": _Context(**{job: _Context(result=result) for job, result in run.results.items()}),
        }
        return eval(python.strip(), {"__builtins__": {}}, names)

    def _step(self, job, step, run, inputs, folder):
        def rendered(mapping):
            return {
                name: re.sub(r"\$\{\{(.*?)\}\}", lambda m: str(self._value(m[1], run, inputs)), str(text))
                for name, text in mapping.items()
            }

        if "uses" in step:
            action = step["uses"].partition("@")[0]
            if action in ("actions/checkout", "./.github/actions/setup"):
                return True
            move = {"actions/upload-artifact": self._upload, "actions/download-artifact": self._download}[action]
            return move(rendered(step["with"]), run, folder)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_SECRET)}
        environment |= rendered(WORKFLOW["env"] | job.get("env", {}) | step.get("env", {}))
        environment["GITHUB_STEP_SUMMARY"] = str(folder / "summary.md")
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        if step["name"] != run.in_bash:
            with patch.dict(os.environ, environment, clear=True), chdir(folder):
                code, output = self.cli(*shlex.split(step["run"])[1:])
        else:
            done = subprocess.run(
                ["bash", "-ec", step["run"]], cwd=folder, env=environment, capture_output=True, text=True
            )
            code, output = done.returncode, done.stdout + done.stderr
        run.log += f"--- {step['name']}: exit {code}\n{output}"
        return code == 0

    def _upload(self, options, run, folder):
        patterns = options["path"].split()
        wanted = [pattern for pattern in patterns if not pattern.startswith("!")]
        root = folder / os.path.commonpath([pattern.partition("*")[0] for pattern in wanted])
        files = {f for pattern in wanted for hit in folder.glob(pattern) for f in (hit, *hit.rglob("*")) if f.is_file()}
        left_out = [folder / pattern[1:] for pattern in patterns if pattern.startswith("!")]
        files = {file for file in files if not any(map(file.is_relative_to, left_out))}
        if files:
            run.artifacts[options["name"]] = {str(file.relative_to(root)): file.read_bytes() for file in files}
        return True

    def _download(self, options, run, folder):
        artifact = self.runs[int(options.get("run-id", run.id))].artifacts.get(options["name"])
        for name, content in (artifact or {}).items():
            path = folder / options["path"] / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return artifact is not None
