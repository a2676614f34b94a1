"""DuckDB's results in types that reach Arrow with their values intact."""

from collections.abc import Iterator, Sequence

from duckdb import DuckDBPyRelation
from duckdb.sqltypes import DuckDBPyType

from fill_assets.errors import Refused

_AS_TEXT = ("hugeint", "uhugeint", "bignum", "bit", "interval", "time with time zone")
"""Arrow would be given another number, raw bytes or a time without its zone. Their text is exact."""
_OF_NO_COLUMN = ("union", "variant", "geometry")


def exact(relation: DuckDBPyRelation, labels: Sequence[str]) -> list[str]:
    """Write the SQL that selects each column exactly. `labels` name them in a refusal."""
    selected = []
    for number, (label, kind) in enumerate(zip(labels, relation.types, strict=True), 1):
        for name, member in _members(kind):
            if not name:
                raise Refused(f"{label} is a struct whose fields have no names. Write it as {{'name': value, ...}}.")
            if member.id in (*_AS_TEXT, *_OF_NO_COLUMN):
                raise Refused(f"{label} holds a {member}, which no column can. Cast that part, such as to VARCHAR.")
        if kind.id in _OF_NO_COLUMN:
            raise Refused(f"{label} is a {kind}, which no column can hold. Cast it, such as to VARCHAR.")
        selected.append(f"#{number}::VARCHAR" if kind.id in _AS_TEXT else f"#{number}")
    return selected


def _members(kind: DuckDBPyType) -> Iterator[tuple[str, DuckDBPyType]]:
    is_nested = kind.id in ("struct", "list", "array", "map")
    for name, member in kind.children if is_nested else ():
        if isinstance(member, DuckDBPyType):
            yield name, member
            yield from _members(member)
