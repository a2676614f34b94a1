"""The copies that a fill draws on, in a profile's columns: from the parts, or from a staged read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import msgspec
import pyarrow as pa

from fill_assets.advice import Advice, Command
from fill_assets.comments.read.chunks import Chunk, json_property, planned_scopes, read_part, scopes_of
from fill_assets.comments.record import columns as c
from fill_assets.comments.record.copy import OTHER_ATTRIBUTES, PART_SCHEMA
from fill_assets.comments.record.profile import Profile, unknown_attribute
from fill_assets.comments.record.scope import PlanScope
from fill_assets.engine.cells import single
from fill_assets.engine.sources.values import Unit
from fill_assets.engine.verdict import Verdict
from fill_assets.errors import Refused
from fill_assets.parquet import stored
from fill_assets.request import PARTS
from fill_assets.storage.files import sha256_of
from fill_assets.storage.formats import Format

IDENTITY = ("key", c.ID, c.DATE)
PROFILE_PROPERTY = "profile"
SHAPE_PROPERTY = "shape"
_PARTS_IN_A_UNIT = 8
_RESTAGE = Advice("Run {} or {} again.", Command("stage"), Command("fetch"))
STAGED = Format(1, _RESTAGE)


@dataclass(frozen=True)
class SourceRows:
    source: str
    sha256: str | None
    count: int
    units: list[Unit]
    shape: str | None
    scopes: frozenset[PlanScope]
    """What was planned, and so read."""


def staged_schema(profile: Profile) -> pa.Schema:
    """A column that is not built in holds its attribute's JSON text: only the table can say what type it needs."""
    return pa.schema(
        pa.field(name, pa.string()) if name in profile.attributes else PART_SCHEMA.field(name)
        for name in (*IDENTITY, *profile.columns)
    )


def part_column(attribute: str) -> str:
    """The column of a part that holds an attribute."""
    return next((column for column, name in c.MAPPED.items() if name == attribute), OTHER_ATTRIBUTES)


def from_parts(chunks: list[Chunk], profile: Profile) -> SourceRows:
    def load(group: list[Chunk], columns: Sequence[str]) -> pa.Table:
        return pa.concat_tables(_project(chunk, profile, columns) for chunk in group)

    for column, attribute in profile.attributes.items():
        if attribute not in c.ATTRIBUTE_TYPES:
            values = (load([chunk], [column])[column] for chunk in chunks)
            if all(cells.null_count == len(cells) for cells in values):
                sample = read_part(chunks[0].part, [OTHER_ATTRIBUTES])[OTHER_ATTRIBUTES].to_pylist()
                raise unknown_attribute(attribute, set(chain.from_iterable(map(msgspec.json.decode, sample))))
    groups = [chunks[start : start + _PARTS_IN_A_UNIT] for start in range(0, len(chunks), _PARTS_IN_A_UNIT)]
    units = [_unit(sum(chunk.rows() for chunk in group), partial(load, group)) for group in groups]
    work, shape = chunks[0].work, chunks[0].shape
    return SourceRows(PARTS, None, sum(unit.rows for unit in units), units, shape, planned_scopes(work, shape))


def from_staged(path: Path, profile: Profile) -> SourceRows:
    with stored.opened(path, STAGED) as file:
        footer, names, shape = file.metadata, file.schema_arrow.names, stored.key_value(file, SHAPE_PROPERTY)
    staged = staged_profile(path)
    if staged and not staged.same_columns(profile):
        raise Refused(
            f"{path} was staged for the profile {staged.name} ({', '.join(staged.columns)}), which is not the "
            f"profile {profile.name}. Give the profile it was staged for, or stage again."
        )
    schema = staged_schema(profile)
    if missing := [name for name in schema.names if name not in names]:
        raise Refused(f"{path} lacks {', '.join(missing)}, which the profile {profile.name} needs. {_RESTAGE}")
    sha256 = sha256_of(path)
    if digest_file(path).exists():
        digest_matches(path, sha256).require()

    def load(group: int, columns: Sequence[str]) -> pa.Table:
        with stored.opened(path, STAGED, metadata=footer, binary_type=pa.large_binary()) as file:
            return file.read_row_group(group, columns, use_threads=False).select(columns)

    units = [
        _unit(footer.row_group(group).num_rows, partial(load, group), stored.bounds(footer, [group], c.ID))
        for group in range(footer.num_row_groups)
    ]
    return SourceRows(str(path), sha256, footer.num_rows, units, shape, scopes_of(path, STAGED))


def _unit(rows: int, load: Callable[[Sequence[str]], pa.Table], bounds: tuple[str, str] | None = None) -> Unit:
    return Unit(rows, load, lambda indices: single(load(["key"])["key"].take(indices)).cast(pa.large_string()), bounds)


def staged_profile(path: Path) -> Profile | None:
    return json_property(path, STAGED, PROFILE_PROPERTY, Profile)


def digest_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def digest_matches(path: Path, sha256: str) -> Verdict:
    recorded = digest_file(path).read_text("utf-8-sig", "replace").strip()[:64].lower()
    return Verdict.compare("digest", recorded, sha256, f"{path} changed after it was staged. {_RESTAGE}")


def _project(chunk: Chunk, profile: Profile, columns: Sequence[str]) -> pa.Table:
    sources = {name: part_column(profile.attributes[name]) if name in profile.attributes else name for name in columns}
    part = read_part(chunk.part, list(dict.fromkeys(sources.values())))
    others = []
    if OTHER_ATTRIBUTES in sources.values():
        decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
        others = [decode(text) for text in part[OTHER_ATTRIBUTES].to_pylist()]

    def values(name: str) -> pa.Array:
        if name not in profile.attributes:
            return part[name]
        if sources[name] == OTHER_ATTRIBUTES:
            given = [attributes.get(profile.attributes[name]) for attributes in others]
        else:
            given = part[sources[name]].to_pylist()
        return pa.array([None if value is None else msgspec.json.encode(value) for value in given], pa.string())

    return pa.table({name: values(name) for name in columns})
