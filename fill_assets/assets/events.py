"""The reporter of a step: what it says reaches the run's events too, in the UI's terms."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import dagster as dg

from fill_assets.advice import Text
from fill_assets.assets.graph import Graph
from fill_assets.assets.ui_terms import sentences
from fill_assets.reporter import Advance, Reporter


@dataclass(frozen=True)
class RunEvents(Reporter):
    """Without a terminal, it tells only the run."""

    context: dg.OpExecutionContext
    graph: Graph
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
