"""Says in the UI's terms what a message says in the CLI's."""

import re

from fill_assets.assets.graph import Graph

_JOBS = {
    "plan": "plan",
    "read": "read",
    "stage": "stage",
    "prepare": "prepare_for_review",
    "write": "commit_every_batch",
    "undo": "undo",
    "audit": "audit",
    "status": "refresh",
}
_COMMAND = re.compile(rf"(?:`|fill-comment-fields )({'|'.join(_JOBS)})\b|\b(prepare) again|\b(write) with")
_FLAG = re.compile(r"(?<![\w-])--([a-z][a-z-]+)")
_NOT_CONFIG = {"workdir", "archive", "help"}


def in_ui_terms(message: str, graph: Graph) -> str:
    """A sentence to add to a message."""
    jobs = dict.fromkeys(graph.named(_JOBS["".join(found)]) for found in _COMMAND.findall(message))
    fields = dict.fromkeys(flag.replace("-", "_") for flag in _FLAG.findall(message) if flag not in _NOT_CONFIG)
    steps = [f"launch the job {' or '.join(jobs)}"] * bool(jobs) + [f"set {', '.join(fields)} in the launchpad"] * bool(
        fields
    )
    return f" In the UI: {', and '.join(steps or ['once that is done, launch the job again'])}."
