"""Turns a request's file, table or query, its formulas, or both, into the values of a fill."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.advice import Advice, Option
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources.files.source import open_files
from fill_assets.engine.sources.function.formula import Functions
from fill_assets.engine.sources.headers import Naming
from fill_assets.engine.sources.query.source import open_query
from fill_assets.engine.sources.query.suggestion import require_no_window
from fill_assets.engine.sources.sql import nanoseconds
from fill_assets.engine.sources.sql.expression import Expression, bind_expressions
from fill_assets.engine.sources.table import open_table
from fill_assets.engine.sources.values import DeferredUnits, Formula, SourceRows, Values
from fill_assets.engine.targets import fill_name, resolve
from fill_assets.errors import Refused, UsageError
from fill_assets.iceberg.positions import Indices
from fill_assets.iceberg.rows import StoredFile
from fill_assets.iceberg.table_state import TableState
from fill_assets.names import matching_name, nearest
from fill_assets.request import FromFile, FromQuery, FromTable, Request
from fill_assets.state.spec import FillSpec, identity_of, where_of

_SAMPLE_ROWS = 8


@dataclass(frozen=True)
class CompositeSource:
    functions: Functions
    snapshot: int | None = None
    """A source that is a table is read at this snapshot, or else as it is now."""
    snapshots: Mapping[str, int | None] | None = None
    """The same for each table of a query."""

    def open(self, state: TableState, request: Request, scratch: Path) -> Values:
        source = self._source_rows(state, request, scratch)
        if source is None:
            return self._computed(state, request, None)
        has_formulas = request.set or request.call
        values = self._computed(state, request, source) if has_formulas else _given(state, request, source)
        return replace(
            values,
            sha256=source.sha256,
            is_meant_to_match=True,
            snapshot=source.snapshot,
            known_as=source.known_as,
            is_own=source.is_own,
            snapshots=source.snapshots,
            own_reads=source.own_reads,
            mixes_own_rows=source.mixes_own_rows,
        )

    def _source_rows(self, state: TableState, request: Request, scratch: Path) -> SourceRows | None:
        if not isinstance(source := request.source, FromFile | FromTable | FromQuery):
            return None
        if not identity_of(state, request)[0]:
            advice = Advice("Name the columns that identify a row with {}.", Option("key"))
            raise Refused(f"{state.name} has no identifier fields.", advice)
        if isinstance(source, FromFile):
            return open_files(source, Naming.of(state, request), scratch)
        if isinstance(source, FromQuery):
            return open_query(state, source, Naming.of(state, request), self.snapshots, scratch)
        return open_table(state, source.table.strip(), self.snapshot, request)

    def _computed(self, state: TableState, request: Request, source: SourceRows | None) -> Values:
        formulas = self._formulas(state, request, source)
        sample = partial(_sample, state, request, source)
        types = {name: partial(f.result_type, name, partial(sample, f.reads)) for name, f in formulas.items()}
        spec = resolve(state, request, list(formulas), types)
        formulas = dict(zip(spec.columns, formulas.values(), strict=True))
        expressions = {name: formula for name, formula in formulas.items() if isinstance(formula, Expression)}
        null_literals = [name for name, found in expressions.items() if found.is_null]
        added = {".".join(path) for path in spec.added}
        for name in null_literals:
            if name not in added and name not in spec.overwrite:
                overwrite = Option("overwrite", name)
                raise UsageError(Advice("Setting {} to NULL changes nothing without {}.", name, overwrite))
        values = Values(
            spec,
            None,
            "; ".join([*request.set, *request.call]),
            formulas=formulas,
            renames={name: found.renames for name, found in expressions.items() if found.renames},
            null_literals=null_literals,
            on_null=request.on_null,
        )
        if source is None:
            return values
        for found in expressions.values():
            _require_one_reading(found, source)
            _require_whole_microseconds(found, source)
        read = {name: source.types[name] for formula in formulas.values() for name in formula.source_reads}
        return replace(values, source_rows=source.units, name=f"{source.name}; {values.name}", source_types=read)

    def _formulas(self, state: TableState, request: Request, source: SourceRows | None) -> dict[str, Formula]:
        formulas: dict[str, Formula] = {}
        types = source.types if source else None
        try:
            expressions = bind_expressions(request.set, state, types) if request.set else []
        except (Refused, UsageError):
            if source is None:
                require_no_window(state, request)
            raise
        chosen = [fill_name(state, name) for name in request.columns]
        for typed_name, formula in (*expressions, *self.functions.bind(request.call, state, types, chosen)):
            if (name := fill_name(state, typed_name)) in formulas:
                raise UsageError(f"{name} is given twice. Give each column one expression or function.")
            formulas[name] = formula
        if unset := [name for name in chosen if name not in formulas]:
            problem = Advice("{} names {}, which no {} does.", Option("columns"), unset[0], Option("set"))
            raise UsageError(problem, "Correct one of them.")
        return {name: formulas[name] for name in chosen} or formulas


def _require_one_reading(expression: Expression, source: SourceRows) -> None:
    """As text, 9 comes after 10, and 1.0 is not 1. Cells without a digit are neither numbers nor dates."""
    for name in (name for name in expression.compares if name in source.untyped):
        cells = (unit.load([name])[name].cast(pa.large_string()) for unit in source.units)
        if any(pc.any(pc.match_substring_regex(text, "[0-9]")).as_py() for text in cells):
            column = name if name.isidentifier() else '"' + name.replace('"', '""') + '"'
            raise Refused(
                f"{expression.text!r} compares the cells of {name}, which could be meant as text, numbers or dates: "
                "their file has no types.",
                f"Cast each side, as in source.{column}::DOUBLE, source.{column}::DATE or source.{column}::VARCHAR.",
            )


def _require_whole_microseconds(expression: Expression, source: SourceRows) -> None:
    for name in expression.cuts:
        if any(nanoseconds.has_nanoseconds(unit.load([name])[name]) for unit in source.units):
            raise nanoseconds.would_be_dropped(f"source.{name}")


def _given(state: TableState, request: Request, source: SourceRows) -> Values:
    """Fill the columns that the request names, or else all that the source has, from its cells as they are."""
    identity = [name for names in identity_of(state, request) for name in names]
    own = {fill_name(state, name): name for name in source.types}
    chosen = [fill_name(state, name) for name in request.columns]
    for name in chosen:
        if name not in own and (name in state.arrow_schema.names or matching_name(name, own) is None):
            raise Refused(
                f"{source.name} has no column named {name}. {nearest(name, own)} Correct its header, or else that name."
            )
    chosen = [matching_name(name, own) or name for name in chosen]
    chosen = chosen or [name for name, header in own.items() if header not in (*identity, *source.incidental)]
    types = {name: partial(source.types.__getitem__, own[name]) for name in chosen}
    spec = resolve(state, request, chosen, types, of_headers=True)
    if isinstance(request.source, FromQuery):
        _require_named(spec)
    headers = own | {name: name for name in identity}
    units = DeferredUnits(lambda: [replace(unit, load=partial(_load_as, unit.load, headers)) for unit in source.units])
    return Values(spec, units, source.name, on_null=request.on_null, complete=False)


def _require_named(spec: FillSpec) -> None:
    """A database names a result with no alias after its SQL, and a column that is added stays for good."""
    for *_, name in spec.added:
        if not re.fullmatch(r"(?!\d)\w[\w ]*", name):
            raise Refused(f"The query would add a column named {name}.", "Give it a plain name with AS.")


def _load_as(load: Callable[[Sequence[str]], pa.Table], headers: Mapping[str, str], names: Sequence[str]) -> pa.Table:
    return load([headers[name] for name in names]).rename_columns(list(names))


def _sample(state: TableState, request: Request, source: SourceRows | None, reads: Sequence[str]) -> pa.RecordBatch:
    """The first rows in scope. Beside a file or a table, it is not yet known which of them match."""
    table = TableRows(state, where_of(state, request), request.scope.filter)

    def first_rows(file: StoredFile, positions: Indices) -> Iterator[pa.RecordBatch]:
        yield next(file.rows(positions[:_SAMPLE_ROWS], reads)).batch

    for index in () if source else table.in_reach:
        for rows in table.scan(index, first_rows, reads):
            return rows
    return pa.RecordBatch.from_pylist([], pa.schema(map(state.arrow_schema.field, reads)))
