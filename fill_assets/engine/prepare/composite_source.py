"""A source made of a file or a table, of formulas, or of both, held against the table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.advice import Advice, Option
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources.files.source import FileSource
from fill_assets.engine.sources.files.text_files import TextOptions
from fill_assets.engine.sources.function.formula import Functions
from fill_assets.engine.sources.sql.expression import Expression, bind_expressions
from fill_assets.engine.sources.table import TableSource
from fill_assets.engine.sources.values import Formula, SourceRows, Supply, Values
from fill_assets.engine.targets import fill_name, resolve
from fill_assets.errors import Refused, UsageError
from fill_assets.iceberg.positions import Indices
from fill_assets.iceberg.rows import StoredFile
from fill_assets.iceberg.table_state import TableState
from fill_assets.names import matching_name, nearest
from fill_assets.request import FromFile, FromTable, Request
from fill_assets.state.spec import identity_of, where_of

Binder = Callable[[TableState, Mapping[str, pa.DataType] | None], list[tuple[str, Formula]]]
"""Gives formulas, each with its column as it was typed. It is told the columns of the copies, if there are any."""

_SAMPLE_ROWS = 8


@dataclass(frozen=True)
class CompositeSource:
    supply: Supply | None
    binders: Sequence[Binder] = ()
    stated: Sequence[str] = ()
    """The formulas, as they were typed."""

    @classmethod
    def of(cls, request: Request, functions: Functions, snapshot: int | None = None) -> "CompositeSource":
        """A source that is a table is read at `snapshot`, or else as it is now."""
        supply: Supply | None = None
        if isinstance(source := request.source, FromFile):
            supply = FileSource(source.path, TextOptions(source.null, source.encoding))
        elif isinstance(source, FromTable):
            supply = TableSource(source.table.strip(), snapshot)
        binders: list[Binder] = [partial(bind_expressions, request.set)] if request.set else []
        if request.call:
            binders.append(partial(functions.bind, request.call))
        return cls(supply, binders, [*request.set, *request.call])

    def open(self, state: TableState, request: Request, scratch: Path) -> Values:
        if self.supply and not identity_of(state, request)[0]:
            raise Refused(
                f"{state.name} has no identifier fields.",
                Advice("Name the columns that identify a row with {}.", Option("key")),
            )
        copies = self.supply.open(state, request, scratch) if self.supply else None
        if copies and not self.binders:
            return _stated_by(copies, state, request)
        formulas = self._formulas(state, request, copies)
        types = {
            name: partial(f.result_type, partial(_sample, state, request, f, copies)) for name, f in formulas.items()
        }
        spec = resolve(state, request, list(formulas), types)
        read = {name: copies.types[name] for f in formulas.values() for name in f.source_reads} if copies else {}
        formulas = dict(zip(spec.columns, formulas.values(), strict=True))
        expressions = {name: formula for name, formula in formulas.items() if isinstance(formula, Expression)}
        values = Values(
            spec,
            None,
            "; ".join(self.stated),
            formulas=formulas,
            renames={name: found.renames for name, found in expressions.items() if found.renames},
            null_literals=[name for name, found in expressions.items() if found.is_null],
            on_null=request.on_null,
        )
        _require_blanked(values)
        if copies is None:
            return values
        for found in expressions.values():
            _require_one_reading(found, copies)
        return replace(
            values,
            copies=copies.units,
            name=f"{copies.name}; {values.name}",
            sha256=copies.sha256,
            source_types=read,
            is_meant_to_match=True,
            snapshot=copies.snapshot,
            known_as=copies.known_as,
            is_own=copies.is_own,
        )

    def _formulas(self, state: TableState, request: Request, copies: SourceRows | None) -> dict[str, Formula]:
        formulas: dict[str, Formula] = {}
        for bind in self.binders:
            for typed_name, formula in bind(state, copies.types if copies else None):
                if (name := fill_name(state, typed_name)) in formulas:
                    raise UsageError(f"{name} is given twice. Give each column one expression or function.")
                formulas[name] = formula
        chosen = [fill_name(state, name) for name in request.columns]
        if unset := [name for name in chosen if name not in formulas]:
            raise UsageError(
                Advice("{} names {}, which no {} does.", Option("columns"), unset[0], Option("set")),
                "Correct one of them.",
            )
        return {name: formulas[name] for name in chosen} or formulas


def _require_blanked(values: Values) -> None:
    """NULL can only be meant to blank a column, which it would not do without being allowed to overwrite it."""
    added = {".".join(path) for path in values.spec.added}
    for name in values.null_literals:
        if name not in added and name not in values.spec.overwrite:
            raise UsageError(Advice("Setting {} to NULL changes nothing without {}.", name, Option("overwrite", name)))


def _require_one_reading(expression: Expression, copies: SourceRows) -> None:
    """As text, 9 comes after 10, and 1.0 is not 1. Cells without a digit are neither numbers nor dates."""
    for name in (name for name in expression.compares if name in copies.untyped):
        cells = (unit.load([name])[name].cast(pa.large_string()) for unit in copies.units)
        if any(pc.any(pc.match_substring_regex(text, "[0-9]")).as_py() for text in cells):
            column = name if name.isidentifier() else '"' + name.replace('"', '""') + '"'
            raise Refused(
                f"{expression.text!r} compares the cells of {name}, which could be meant as text, numbers or dates: "
                "their file has no types.",
                f"Cast each side, as in source.{column}::DOUBLE, source.{column}::DATE or source.{column}::VARCHAR.",
            )


def _stated_by(copies: SourceRows, state: TableState, request: Request) -> Values:
    identity = [name for names in identity_of(state, request) for name in names]
    own = {fill_name(state, name): name for name in copies.types}
    chosen = [fill_name(state, name) for name in request.columns]
    for name in chosen:
        if name not in own and (name in state.arrow_schema.names or matching_name(name, own) is None):
            raise Refused(
                f"{copies.name} has no column named {name}. {nearest(name, own)} Correct its header, or else that name."
            )
    chosen = [matching_name(name, own) or name for name in chosen]
    chosen = chosen or [name for name, header in own.items() if header not in (*identity, *copies.incidental)]
    types = {name: partial(copies.types.__getitem__, own[name]) for name in chosen}
    spec = resolve(state, request, chosen, types, of_headers=True)
    headers = own | {name: name for name in identity}
    units = [replace(unit, load=partial(_load_as, unit.load, headers)) for unit in copies.units]
    return Values(
        spec,
        units,
        copies.name,
        copies.sha256,
        on_null=request.on_null,
        is_meant_to_match=True,
        complete=False,
        snapshot=copies.snapshot,
        known_as=copies.known_as,
        is_own=copies.is_own,
    )


def _load_as(load: Callable[[Sequence[str]], pa.Table], headers: Mapping[str, str], names: Sequence[str]) -> pa.Table:
    return load([headers[name] for name in names]).rename_columns(list(names))


def _sample(state: TableState, request: Request, formula: Formula, copies: SourceRows | None) -> pa.RecordBatch:
    """The first rows in scope. Beside a file or a table, it is not yet known which of them match."""
    table = TableRows(state, where_of(state, request), request.scope.filter)
    for index in () if copies else table.in_reach:
        for rows in table.scan(index, partial(_first_rows, formula.reads), formula.reads):
            return rows
    return pa.RecordBatch.from_pylist([], pa.schema(map(state.arrow_schema.field, formula.reads)))


def _first_rows(columns: Sequence[str], stored: StoredFile, positions: Indices) -> Iterator[pa.RecordBatch]:
    yield next(stored.rows(positions[:_SAMPLE_ROWS], columns)).batch
