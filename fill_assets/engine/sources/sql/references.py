"""The columns and fields that an expression names, found in DuckDB's parse of it. No I/O.

DuckDB ignores letter case in names, and Iceberg does not. So a column or a field that has a namesake in another case
is looked up here, and DuckDB is handed it under an alias.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.advice import Advice, Option
from fill_assets.engine.sources.sql.syntax import Node, operands, string_literal
from fill_assets.engine.sources.values import SOURCE_PREFIX
from fill_assets.errors import Refused
from fill_assets.iceberg.new_columns import FieldPath
from fill_assets.iceberg.projection import children
from fill_assets.names import alike, matching_name, nearest, require_unambiguous

SourceTypes = Mapping[str, pa.DataType] | None
"""The columns of a file or a table that an expression can name as source.NAME, if there is one."""


class References:
    def __init__(self, schema: pa.Schema, source_types: SourceTypes = None) -> None:
        self._row = pa.struct(schema)
        self._source_types = source_types
        self.source_columns: list[str] = []
        self.aliases: dict[FieldPath, str] = {}

    @property
    def columns(self) -> list[str]:
        return [name for name in self._row.names if any(path[0] == name for path in self.aliases)]

    def project(self, rows: pa.Table | pa.RecordBatch) -> pa.Table:
        """Select the cells that the expression names, under the names that DuckDB knows them by."""
        cells = {
            name: pc.struct_field(rows[column], list(fields)) if fields else rows[column]
            for (column, *fields), name in self.aliases.items()
        }
        cells |= {f"\x1fs{n}": rows[SOURCE_PREFIX + name] for n, name in enumerate(self.source_columns)}
        return pa.table(cells or {"_none": pa.nulls(rows.num_rows, pa.bool_())})

    def resolve(self, tree: Any) -> Any:
        """Note what a parsed expression names, and return it with the names that DuckDB will be handed."""
        if isinstance(tree, list):
            return list(map(self.resolve, tree))
        if not isinstance(tree, dict):
            return tree
        if _is_column(tree) and (alias := self._source_alias(tree["column_names"])):
            return tree | {"column_names": [alias, *tree["column_names"][2:]]}
        if (names := _names(tree)) and (alias := self._alias(names)):
            return {"class": "COLUMN_REF", "type": "COLUMN_REF", "column_names": [alias], "alias": tree["alias"]}
        if _is_column(tree):
            return self._resolve_dotted(tree)
        return {key: self.resolve(child) for key, child in tree.items()}

    def source_column(self, node: Node, whole: bool = False) -> str | None:
        """Find the source's column that a node names. Unless `whole`, it may name a field of it."""
        names = node["column_names"] if _is_column(node) else []
        if not self._source_alias(names) or (whole and len(names) > 2):
            return None
        return matching_name(names[1], self._source_types or {})

    def own_field(self, node: Node) -> tuple[str, pa.DataType] | None:
        """Find the table's column or field that a reference to a column names, with its type."""
        path, kinds = self._follow(node["column_names"])
        return (".".join(path), kinds[-1]) if path and not self.source_column(node) else None

    def _source_alias(self, names: Sequence[str]) -> str | None:
        if self._source_types is None or len(names) < 2 or names[0].casefold() != "source":
            return None
        require_unambiguous(names[1], self._source_types)
        if (name := matching_name(names[1], self._source_types)) is None:
            raise Refused(f"The source has no column {names[1]}. {nearest(names[1], self._source_types)}")
        if holds_namesakes(self._source_types[name]):
            raise Refused(f"source.{name} holds fields whose names differ only in letter case. Rename one of them.")
        if name not in self.source_columns:
            self.source_columns.append(name)
        return f"\x1fs{self.source_columns.index(name)}"

    def _resolve_dotted(self, tree: Node) -> Node:
        """A dotted name may go on past the struct fields, into a map or JSON."""
        names = tree["column_names"]
        for length in range(len(names) - 1, 0, -1):
            if alias := self._alias(names[:length]):
                return tree | {"column_names": [alias, *names[length:]]}
        if path := self._follow(names[:1])[0]:
            self._use(path, self._row.field(path[0]).type, path[0])
        return tree

    def _alias(self, names: Sequence[str]) -> str | None:
        """Give the column or field at exactly these names an alias, if the way to it passes any namesakes."""
        path, kinds = self._follow(names)
        if len(path) < len(names):
            return None
        if len(alike(path[0], self._row.names)) == 1 and not holds_namesakes(kinds[0]):
            return None
        return self._use(path, kinds[-1], f"\x1f{len(self.aliases)}")

    def _follow(self, names: Sequence[str]) -> tuple[FieldPath, list[pa.DataType]]:
        """Follow the names through the row and its structs as far as they lead, with the type at each step."""
        path, kinds = [], [self._row]
        for name in names:
            fields = kinds[-1].names if pa.types.is_struct(kinds[-1]) else []
            require_unambiguous(name, fields)
            if (match := matching_name(name, fields)) is None:
                break
            path.append(match)
            kinds.append(kinds[-1].field(match).type)
        return tuple(path), kinds[1:]

    def _use(self, path: FieldPath, kind: pa.DataType, name: str) -> str:
        if holds_namesakes(kind):
            raise Refused(
                f"{'.'.join(path)} holds fields whose names differ only in letter case, which an expression cannot "
                "take as a whole.",
                Advice("Name one field of a struct, as in column.field, or give the values with {}.", Option("from")),
            )
        return self.aliases.setdefault(path, name)


def _is_column(node: Node) -> bool:
    return node.get("class") == "COLUMN_REF"


def _names(node: Node) -> list[str]:
    """List the names in `a.b`, `(a).b`, `a['b']` or `struct_extract(a, 'b')`. Any other expression has none."""
    if _is_column(node):
        return list(node["column_names"])
    extracts = node.get("type") in ("STRUCT_EXTRACT", "ARRAY_EXTRACT") or node.get("function_name") == "struct_extract"
    match operands(node) if extracts else []:
        case [whole, part] if (field := string_literal(part)) is not None and (names := _names(whole)):
            return [*names, field]
    return []


def holds_namesakes(kind: pa.DataType) -> bool:
    names = [field.name for field in children(kind)]
    return any(len(alike(field.name, names)) > 1 or holds_namesakes(field.type) for field in children(kind))
