"""The archive as a source of values: the copies of a read, with the rule for the attachments list."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.advice import Advice, Command, Option
from fill_assets.comments.read.chunks import read_chunks
from fill_assets.comments.record import columns as c
from fill_assets.comments.record.profile import Profile, load_profile
from fill_assets.comments.record.scope import PlanScope
from fill_assets.comments.record.shapes import may_replace, shape_of
from fill_assets.comments.stage.copies import from_parts, from_staged
from fill_assets.engine.cells import decoded, single
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources.lossless import Typed, one_by_one
from fill_assets.engine.sources.values import Rule, Values
from fill_assets.engine.targets import resolve
from fill_assets.errors import Refused, UsageError
from fill_assets.iceberg.table_state import TableState
from fill_assets.names import matching_name, nearest
from fill_assets.request import PARTS, SCOPE_COLUMNS, FromArchive, Mode, Request
from fill_assets.state.spec import FillSpec
from fill_assets.state.workdir import WorkDir

_SCOPES_NAMED = 5


def _shape_hint(existing: str) -> str | None:
    return (
        shape := shape_of(existing)
    ) and f"The held values fit the shape {shape}: plan and read with --shape {shape}."


_LISTS = Rule(may_replace, "the held list is not this one in an earlier shape", _shape_hint)


@dataclass(frozen=True)
class ArchiveSource:
    work: WorkDir

    def open(self, state: TableState, request: Request, scratch: Path) -> Values:
        assert isinstance(request.source, FromArchive)
        reads, profile = request.source.reads, load_profile(request.source.profile, self.work.profiles)
        spec = fill_spec(state, request, profile)
        is_staged = reads is not None and reads != PARTS
        copies = from_staged(Path(str(reads)), profile) if is_staged else from_parts(read_chunks(self.work), profile)
        require_read(TableRows(spec.view(state), spec.where, spec.filter), copies.scopes)
        return Values(
            spec,
            copies.units,
            copies.source,
            copies.sha256,
            rules={c.ATTACHMENTS: _LISTS},
            converters=_converters(spec.view(state), spec, profile),
            profile=profile.name,
            shape=copies.shape,
            on_null=request.on_null,
            default_mode=Mode.MERGE_ON_READ,
        )


def require_comments(state: TableState) -> None:
    if c.ID not in state.arrow_schema.names:
        raise Refused(
            f"No values are given for {state.name}, which is not the comments table.",
            Advice("Give {}, {}, {} or {}.", Option("from"), Option("from-table"), Option("set"), Option("call")),
        )


def fill_spec(state: TableState, request: Request, profile: Profile) -> FillSpec:
    """Refuse a table that lacks a column of the profile, or has it in a type that cannot hold the source's values."""
    require_comments(state)
    if tuple(request.key) not in ((), (c.ID,)) or tuple(request.version) not in ((), (c.DATE,)):
        raise UsageError(
            f"A fill from the archive goes by {c.ID} and {c.DATE}.",
            Advice("For another key, give {} or {}.", Option("from"), Option("set")),
        )
    if odd := [name for name in request.columns if matching_name(name, profile.columns) is None]:
        raise Refused(f"The profile {profile.name} has no column {odd[0]}. {nearest(odd[0], profile.columns)}")
    chosen = [name for name in profile.columns if not request.columns or matching_name(name, request.columns)]
    spec = resolve(
        state,
        request.model_copy(update={"key": (c.ID,), "version": (c.DATE,)}),
        chosen,
        {name: pa.int32 if name == c.DUPLICATES else pa.string for name in chosen if name not in profile.attributes},
    )
    state = spec.view(state)
    for name in (*spec.identity, *chosen):
        if name not in state.arrow_schema.names:
            raise Refused(
                f"{state.name} spells {name} in other letters.",
                Advice("Rename it, or leave it out with {}.", Option("columns")),
            )
        kind = state.arrow_schema.field(name).type
        if name in profile.attributes:
            fits = _converter(name, profile.attributes[name], kind) is not None
        else:
            fits = pa.types.is_large_string(kind) or (name == c.DUPLICATES and pa.types.is_integer(kind))
        if not fits:
            raise Refused(
                f"The column {name} of {state.name} is {state.schema.find_type(name)}, which cannot hold what the "
                "source states for it. Check the profile and the column's type."
            )
    return spec


def _converters(state: TableState, spec: FillSpec, profile: Profile) -> Mapping[str, Callable[[pa.Array], Typed]]:
    """A column that is not built in holds its attribute's JSON text. A wrong JSON type is refused, never coerced."""

    def typed(name: str, values: pa.Array) -> Typed:
        kind = state.arrow_schema.field(name).type
        convert = _converter(name, profile.attributes[name], kind)
        assert convert is not None
        return one_by_one(single(values), kind, convert)

    return {name: partial(typed, name) for name in spec.columns if name in profile.attributes}


def _converter(name: str, attribute: str, kind: pa.DataType) -> Callable[[str], Any] | None:
    """A function from an attribute's JSON text to a cell, raising ValueError; None if the types can never fit."""
    json_type = c.ATTRIBUTE_TYPES.get(attribute)

    def strictly(expected: Any) -> Callable[[str], Any]:
        return msgspec.json.Decoder(expected).decode

    text, integer = strictly(str), strictly(int)

    options: dict[type, Callable[[str], Any]] = {}
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        arrays = strictly(list)
        options = {str: text, int: lambda json: str(integer(json))}
        if name.endswith("_json"):
            options = {list: lambda json: c.compact_json(arrays(json)), **options}
    elif pa.types.is_integer(kind):
        options = {int: lambda json: c.fitting(integer(json), kind.bit_width)}
    elif pa.types.is_boolean(kind):
        options = {bool: strictly(bool)}
    elif pa.types.is_float64(kind):
        options = dict.fromkeys((float, int), strictly(float))
    elif pa.types.is_timestamp(kind):
        options = {str: lambda json: c.to_instant(text(json))}
    return options.get(json_type) if json_type else next(iter(options.values()), None)


def require_read(rows: TableRows, planned: Collection[PlanScope]) -> None:
    """Refuse a scope with a row outside the read, which would pass for a row that has nothing to fill."""
    if PlanScope() in planned or not _has_a_row_outside(rows, planned):
        return
    named = sorted(planned)[:_SCOPES_NAMED]
    more = ", ..." if len(planned) > len(named) else ""
    raise Refused(
        f"Only the comments of {', '.join(map(str, named))}{more} have been read, and this fill covers other rows.",
        Advice(
            "Narrow it with {}, or run {} and {} for the rest. A staged read must then be staged again.",
            Option(named[0].kind, named[0].value),
            Command("plan"),
            Command("read"),
        ),
    )


def _has_a_row_outside(rows: TableRows, planned: Collection[PlanScope]) -> bool:
    read = {
        column: pa.array([scope.value for scope in planned if scope.kind == kind], pa.large_string())
        for kind, column in SCOPE_COLUMNS.items()
        if column in rows.state.arrow_schema.names
    }
    for index in rows.in_reach:
        for stored, positions in rows.in_scope(index):
            for at, cells in stored.rows(positions, list(read)):
                inside = np.zeros(len(at), bool)
                for column, values in read.items():
                    inside |= np.asarray(pc.is_in(decoded(cells[column]), values))
                if not inside.all():
                    return True
    return False
