"""Tells a run what a step reports, with each next step in the UI's terms: jobs, and fields of the launchpad."""

import json
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import dagster as dg

from fill_assets.advice import Command, Option, Text, Wording, in_the_shell, worded
from fill_assets.assets.graph import JOBS, Graph
from fill_assets.reporter import Advance, Reporter, printable

_OF_RESOURCES = {"workdir": "the path of the resource work", "archive": "the location of the resource archive"}


def sentences(text: Text, graph: Graph | None) -> str:
    """The UI's terms begin with "the", which takes a capital at the start of a sentence."""
    if graph is None:  # A job's asset has no jobs beside it, so its next steps are commands.
        return printable(str(text))
    return re.sub(r"(^|\. )the ", r"\1The ", printable(worded(text, in_the_ui(graph))))


def in_the_ui(graph: Graph) -> Wording:
    def field(option: Option) -> str:
        value = "" if option.value is None else f": {json.dumps(option.value, default=str, ensure_ascii=False)}"
        return f"`{option.identifier}{value}`"

    def wording(term: Option | Command) -> str:
        if isinstance(term, Option):
            return _OF_RESOURCES.get(term.name) or f"the config field {field(term)}"
        if term.name not in JOBS:
            return in_the_shell(term)
        fields = [field(option) for option in term.options if option.name not in (*_OF_RESOURCES, "help")]
        job = f"the job {graph.named(JOBS[term.name][0])}"
        return f"{job} with {', '.join(fields)}" if fields else job

    return wording


@dataclass(frozen=True)
class RunEvents(Reporter):
    """The reporter of a step. Without a terminal, it tells only the run."""

    context: dg.OpExecutionContext
    graph: Graph | None = None
    terminal: Reporter | None = None

    def say(self, text: Text) -> None:
        if self.terminal:
            self.terminal.say(text)
        self.context.log.info(sentences(text, self.graph))

    def warn(self, text: Text) -> None:
        if self.terminal:
            self.terminal.warn(text)
        self.context.log.warning(sentences(text, self.graph))

    def result(self, data: Callable[[], object], text: str = "") -> None:
        if self.terminal:
            self.terminal.result(data, text)

    def tag(self, name: str, value: str) -> None:
        """In the list of runs, only a tag can show a fill's name or a warning."""
        self.context.instance.add_run_tags(self.context.run.run_id, {name: value})

    def progress(self, step: str, total: int, unit: str) -> AbstractContextManager[Advance]:  # type: ignore[override]
        return (self.terminal or Reporter()).progress(step, total, unit)

    def stop_if_asked(self) -> None:
        """Terminate marks the run and then sends a signal, which a library may swallow."""
        run = self.context.instance.get_run_by_id(self.context.run.run_id)
        if run and (run.is_finished or run.status is dg.DagsterRunStatus.CANCELING):
            raise dg.DagsterExecutionInterruptedError
