"""Words a next step in the UI's terms: jobs, and fields of the launchpad."""

import json
import re

from fill_assets.advice import Command, Option, Text, Wording, in_the_shell, worded
from fill_assets.assets.graph import Graph
from fill_assets.reporter import printable

_JOBS = {
    "plan": "plan",
    "read": "read",
    "stage": "stage",
    "attributes": "attributes",
    "prepare": "prepare_for_review",
    "write": "commit_every_batch",
    "run": "prepare_and_commit",
    "preview": "preview",
    "undo": "undo",
    "audit": "audit",
    "status": "refresh",
}
_OF_RESOURCES = {"workdir": "the path of the resource work", "archive": "the location of the resource archive"}


def sentences(text: Text, graph: Graph) -> str:
    """The UI's terms begin with "the", which takes a capital at the start of a sentence."""
    return re.sub(r"(^|\. )the ", r"\1The ", printable(worded(text, in_the_ui(graph))))


def in_the_ui(graph: Graph) -> Wording:
    def field(option: Option) -> str:
        value = "" if option.value is None else f": {json.dumps(option.value, default=str, ensure_ascii=False)}"
        return f"`{option.identifier}{value}`"

    def wording(term: Option | Command) -> str:
        if isinstance(term, Option):
            return _OF_RESOURCES.get(term.name) or f"the config field {field(term)}"
        if term.name not in _JOBS:
            return in_the_shell(term)
        fields = [field(option) for option in term.options if option.name not in (*_OF_RESOURCES, "help")]
        job = f"the job {graph.named(_JOBS[term.name])}"
        return f"{job} with {', '.join(fields)}" if fields else job

    return wording
