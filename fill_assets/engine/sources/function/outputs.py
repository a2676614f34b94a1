"""The several columns that one call fills, and which part of a result goes to each. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from fill_assets.advice import Advice, Option
from fill_assets.engine.sources.function.results import Column, Unfit, as_cell, as_column, named_fields, shown
from fill_assets.errors import Refused
from fill_assets.iceberg.new_columns import FieldPath
from fill_assets.names import matching_name
from fill_assets.reporter import counted

T = TypeVar("T")


@dataclass(frozen=True)
class Outputs:
    """It makes each result a struct of the type `kind`, which has a field for each column that is really filled."""

    function: str
    paths: Sequence[FieldPath]
    """Of all the columns on the left of the assignment, in its order."""

    @property
    def names(self) -> list[str]:
        return [".".join(path) for path in self.paths]

    def by_position(self, parts: Sequence[T]) -> dict[str, T]:
        if len(parts) != len(self.paths):
            raise self.mismatch(f"a tuple of {counted(len(parts), 'value')}")
        return dict(zip(self.names, parts, strict=True))

    def by_name(self, fields: Sequence[Any], parts: Sequence[T]) -> dict[str, T]:
        """A struct's field, such as address.city, also goes by its own name alone."""
        if list(fields) == self.names:
            return dict(zip(fields, parts, strict=True))
        columns = [self._column_for(str(field)) for field in fields]
        if sorted(columns) != sorted(self.names):
            advice = Advice("Name each field on the left. {} can then choose among them.", Option("columns"))
            raise self.mismatch(f"the fields {shown(list(fields))}", advice if {*columns} >= {*self.names} else "")
        return dict(zip(columns, parts, strict=True))

    def mismatch(self, result: str, advice: Advice | str = "") -> Refused:
        return Refused(
            f"{self.function} returns {result}, but is to fill {', '.join(self.names)}.",
            advice or "Return fields of those names, a tuple in that order, or None.",
        )

    def as_cell(self, result: Any, kind: pa.StructType) -> Any:
        if (fields := named_fields(result)) is not None:
            parts = self.by_name(list(fields), list(fields.values()))
        elif type(result) is tuple:
            parts = self.by_position(result)
        elif as_cell(result, None) is None:
            return None
        else:
            raise self.mismatch(shown(result))
        return _struct({field.name: as_cell(parts[field.name], field.type) for field in kind})

    def as_column(self, returned: Any, rows: int, kind: pa.StructType) -> Column:
        """Take a list as a result for each row, and anything else as an array for each column."""
        if isinstance(returned, list):
            if len(returned) != rows:
                raise self._wrong_batch(f"{counted(len(returned), 'result')} for {counted(rows, 'row')}")
            return [self.as_cell(result, kind) for result in returned]
        parts = self._arrays_of(returned)
        columns = {field.name: as_column(self.function, parts[field.name], rows, field.type) for field in kind}
        if not any(isinstance(column, list) for column in columns.values()):
            return pa.StructArray.from_arrays(list(columns.values()), list(columns))
        cells = [
            column if isinstance(column, list) else [as_cell(cell, field.type) for cell in column]
            for field, column in zip(kind, columns.values(), strict=True)
        ]
        return [_struct(dict(zip(columns, row, strict=True))) for row in zip(*cells, strict=True)]

    def _arrays_of(self, returned: Any) -> Mapping[str, Any]:
        if hasattr(returned, "to_arrow"):
            returned = returned.to_arrow()
        if isinstance(returned, pa.Array | pa.ChunkedArray) and pa.types.is_struct(returned.type):
            return self.by_name(returned.type.names, returned.flatten())
        if isinstance(returned, pa.Table | pa.RecordBatch):
            return self.by_name(returned.column_names, returned.columns)
        if hasattr(returned, "iloc") and returned.ndim == 2:
            return self.by_name(list(returned.columns), [series for _, series in returned.items()])
        if isinstance(returned, np.ndarray) and returned.ndim == 2:
            return self.by_position(list(returned.T))
        if (fields := named_fields(returned)) is not None:
            return self.by_name(list(fields), list(fields.values()))
        if type(returned) is tuple and not any(isinstance(part, tuple) for part in returned):  # Those could be rows.
            return self.by_position(returned)
        raise self._wrong_batch(f"a {type(returned).__name__} for a batch")

    def _wrong_batch(self, result: str) -> Refused:
        return self.mismatch(
            result, "Return a list with a result for each row, a data frame, or a tuple with an array for each column."
        )

    def _column_for(self, field: str) -> str:
        own_names = [path[-1] for path in self.paths]
        if whole := matching_name(field, self.names):
            return whole
        own = matching_name(field, own_names)
        return self.names[own_names.index(own)] if own and own_names.count(own) == 1 else ""


def _struct(cells: dict[str, Any]) -> dict[str, Any] | Unfit:
    """A result is taken or refused as a whole."""
    return next((cell for cell in cells.values() if isinstance(cell, Unfit)), cells)
