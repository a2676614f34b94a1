"""Which column each parameter of a function is given. No I/O."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from fill_assets.engine.sources.function.settings import AnyFunction, bound_names
from fill_assets.engine.sources.values import SOURCE_PREFIX
from fill_assets.errors import Refused
from fill_assets.names import matching_name, nearest
from fill_assets.state.spec import FillSpec

_OF_THE_TABLE, _OF_THE_SOURCE = "table_", "source_"


@dataclass(frozen=True)
class Parameters:
    columns: Mapping[str, pa.Field]
    """By the parameter that is given it."""
    positional: int
    """So many of the first parameters cannot be given by name."""
    source_names: Mapping[str, str]
    """For each parameter that could mean a column of the source, that column."""

    @classmethod
    def of(cls, name: str, called: AnyFunction, table: pa.Schema, source: Mapping[str, pa.DataType]) -> "Parameters":
        """A parameter names a column of the table or of the source. Any other must be bound or have a default."""
        own = {column.name: column for column in table}
        theirs = {column: pa.field(SOURCE_PREFIX + column, kind) for column, kind in source.items()}
        prefixed = {_OF_THE_SOURCE + column: field for column, field in theirs.items()}
        prefixed |= {_OF_THE_TABLE + column: field for column, field in own.items() if source}
        columns, positional = {}, 0
        for parameter in _open_parameters(called):
            found = [side[match] for side in (own, theirs, prefixed) if (match := matching_name(parameter.name, side))]
            has_default = parameter.default is not parameter.empty
            if found and has_default:
                raise Refused(
                    f"{name} has a default for {parameter.name}, which is also a column. Remove the default to be "
                    "given the column. To keep the value, bind it with functools.partial or rename the parameter."
                )
            if not (found or has_default):
                raise Refused(
                    f"{name} has a parameter {parameter.name}, which is no column. "
                    f"{nearest(parameter.name, [*own, *theirs])} Name each parameter after the column that it takes."
                )
            if found and found[0] != found[-1] and matching_name(parameter.name, prefixed):
                raise Refused(
                    f"The parameter {parameter.name} of {name} could mean two columns. For the column of that very "
                    f"name, put {_OF_THE_TABLE} or {_OF_THE_SOURCE} before it. For the other, rename one of them."
                )
            if found:
                columns[parameter.name] = found[0]
                positional += parameter.kind == parameter.POSITIONAL_ONLY
        if not columns:
            raise Refused(f"No parameter of {name} names a column. Give it one, such as the key.")
        explicit = [field for parameter, field in columns.items() if matching_name(parameter, prefixed)]
        named = {parameter: matching_name(parameter, theirs) for parameter in columns}
        source_names = {
            parameter: column
            for parameter, column in named.items()
            if column and (theirs[column] not in explicit or columns[parameter] == theirs[column])
        }
        return cls(columns, positional, source_names)

    def require_unambiguous(self, name: str, spec: FillSpec) -> None:
        """Refuse a name that the source has, and that the table has or will have. A key is equal on both sides."""
        added = [path[0] for path in spec.added]
        for parameter, column in self.source_names.items():
            in_table = not self.columns[parameter].name.startswith(SOURCE_PREFIX)
            if (in_table or matching_name(parameter, added)) and column not in spec.identity:
                raise Refused(
                    f"{name} has a parameter {parameter}, and the table {'has' if in_table else 'is to get'} a column "
                    f"of that name, as the source has. Call it {_OF_THE_SOURCE}{parameter} to be given the source's"
                    + (f", or {_OF_THE_TABLE}{parameter} to be given the table's." if in_table else ".")
                )


def _open_parameters(called: AnyFunction) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(called).parameters.values()
    except ValueError:
        return []
    bound, variadic = bound_names(called), (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [parameter for parameter in parameters if parameter.kind not in variadic and parameter.name not in bound]
