"""Writes options.md from the models in request.py. Run it with `uv run python docs/reference/generate.py`."""

from collections import defaultdict
from enum import StrEnum
from pathlib import Path
from typing import get_args

from fill_assets import request
from fill_assets.request import Declared, Options

PAGE = Path(__file__).with_name("options.md")
COMMANDS: dict[str, tuple[type[Options], ...]] = {
    "run": (request.Request, request.RunOptions),
    "prepare": (request.Request, request.PrepareOptions),
    "write": (request.WriteOptions,),
    "preview": (request.PreviewOptions,),
    "audit": (request.AuditOptions,),
    "undo": (request.UndoOptions,),
    "diff": (request.Rows,),
    "plan": (request.PlanOptions,),
    "read": (request.ReadOptions,),
    "stage": (request.StageOptions,),
    "attributes": (request.AttributesOptions,),
}
FIRST_GROUPS = (request.VALUES, request.ROWS, request.WRITING, request.MACHINES)
INTRODUCTION = """\
# Options

<!-- generate.py writes this page from fill_assets/request.py. -->

In Python and in Dagster's config, an option has the name of its flag with `_` for `-`. An unknown option is an error,
and so is a second use of a flag that is not repeatable.
"""


def usage(option: Declared) -> str:
    """The flag as it is typed, with its value."""
    kinds = (option.field.annotation, *get_args(option.field.annotation))
    if bool in kinds:
        return f"--{option.flag}" if option.default is False else f"--[no-]{option.flag}"
    for kind in kinds:
        if isinstance(kind, type) and issubclass(kind, StrEnum):
            return f"--{option.flag} {'|'.join(kind)}"
    return f"--{option.flag} {option.shown.metavar}"


def meaning(option: Declared) -> str:
    if option.shown.repeatable:
        return f"{option.field.description} Repeatable."
    if option.default is None or option.default is False or option.default == ():
        return str(option.field.description)
    return f"{option.field.description} Default: {option.default}."


def row(*cells: str) -> str:
    escaped = [cell.replace("|", r"\|") for cell in cells]
    return f"| {' | '.join(escaped)} |"


def page() -> str:
    """One table for each group of `--help`. An option outside the groups comes under its command."""
    commands_of = defaultdict(list)
    sections: dict[str, list[tuple[str, str]]] = defaultdict(list, {group: [] for group in FIRST_GROUPS})
    for command, models in COMMANDS.items():
        for option in (declared for model in models for declared in model.declared()):
            described = (usage(option), meaning(option))
            if described not in commands_of:
                sections[option.shown.group or f"`{command}`"].append(described)
            commands_of[described].append(command)

    lines = [INTRODUCTION]
    for title, options in sections.items():
        lines += [f"## {title}", "", row("Flag", "Commands", "Meaning"), "|---|---|---|"]
        lines += [row(f"`{flag}`", ", ".join(commands_of[flag, text]), text) for flag, text in options]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
