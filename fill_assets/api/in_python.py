"""How the Python interface tells things: through `logging` and `warnings`, and with arguments in place of flags."""

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pyiceberg.table import Table
from tqdm import tqdm

from fill_assets.advice import Command, Option, Text, in_the_shell, worded
from fill_assets.engine.sources.function.settings import AnyFunction
from fill_assets.errors import FillError, FillWarning, plain_os_errors
from fill_assets.iceberg.catalog import Catalog
from fill_assets.reporter import Advance, Reporter, printable
from fill_assets.service import Service
from fill_assets.settings import Settings

_LOG = logging.getLogger("fill_assets")
_ARGUMENTS = {"from": "values", "from-table": "values", "call": "set", "branch": "preview"}
_CALLS = {"run": "backfill()", "prepare": "backfill()", "history": "fill_assets.history()", "audit": "Result.audit()"}


def in_python(term: Option | Command) -> str:
    if isinstance(term, Option):
        name = _ARGUMENTS.get(term.name, term.identifier)
        return f"`{name}`" if term.value is None else f"`{name}={term.value!r}`"
    options = {option.name: option.value for option in term.options}
    if term.name == "undo" and "fill" in options:
        return f"`open_fill(table, {options['fill']!r}).undo()`"
    if term.name == "write" and options.keys() <= {"workdir"}:
        return "`backfill()`"
    return f"`{_CALLS[term.name]}`" if term.name in _CALLS else in_the_shell(term)


@contextmanager
def worded_for_python() -> Iterator[None]:
    try:
        with plain_os_errors():
            yield
    except FillError as error:
        error.args = (error.worded(in_python),)
        raise


class Logged(Reporter):
    """Progress is shown only where someone watches: in a terminal or a notebook."""

    def say(self, text: Text) -> None:
        _LOG.info("%s", printable(worded(text, in_python)))

    def warn(self, text: Text) -> None:
        warnings.warn(printable(worded(text, in_python)), FillWarning, stacklevel=2)

    @contextmanager
    def progress(self, step: str, total: int, unit: str) -> Iterator[Advance]:
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        with tqdm(desc=step, total=total, unit=f" {unit}", unit_scale=True, delay=1, disable=not watched) as bar:
            yield bar.update


def service_of(table: Table | None, workdir: str | Path, functions: Mapping[str, AnyFunction] | None = None) -> Service:
    return Service(Settings(workdir), Logged(), Catalog.of(table) if table else None, functions=functions or {})
