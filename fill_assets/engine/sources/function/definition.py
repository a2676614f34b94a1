"""What is read from a function's definition: its module's text and its parameters."""

import hashlib
import importlib
import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from types import ModuleType

import pyarrow as pa

from fill_assets.advice import Advice, Option
from fill_assets.engine.sources.function import loading
from fill_assets.engine.sources.function.calls import Failure
from fill_assets.engine.sources.function.settings import AnyFunction, bound_names, definition_of
from fill_assets.engine.sources.values import SOURCE_PREFIX
from fill_assets.errors import Refused, UsageError
from fill_assets.names import matching_name, nearest
from fill_assets.state.spec import FillSpec

_OF_THE_TABLE, _OF_THE_SOURCE = "table_", "source_"
_MOST_DIGITS = 38


def imported(name: str, folder: str | None = None) -> AnyFunction:
    """Import MODULE:FUNCTION. The folder, by default the current one, is searched first now, and last afterwards."""
    module, _, path = name.partition(":")
    if not all(word.isidentifier() for word in (*module.split("."), *path.split("."))):
        raise UsageError(
            Advice("{} names {}, which cannot be imported.", Option("call"), repr(name)),
            "Write it as MODULE:FUNCTION, such as mylib.urls:host.",
        )
    here = os.path.realpath(os.path.expanduser(folder)) if folder else os.getcwd()
    importlib.invalidate_caches()
    if folder:
        _require_no_namesake(module.partition(".")[0], here)
    sys.path.insert(0, here)
    try:
        called: object = loading.import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise Refused(
                f"There is no module {module}, in {here} or installed. Correct its name, without .py, or run from "
                "its folder."
            ) from None
        raise Refused(f"The module {module} does not import:{Failure.of(error)}Correct it.") from None
    finally:
        sys.path.remove(here)
        if here not in sys.path:
            sys.path.append(here)
    names = dir(called)
    for word in path.split("."):
        called = getattr(called, word, None)
    if not callable(called):
        raise Refused(f"The module {module} has no function {path}. {nearest(path, names)} Correct its name.")
    return called


def _require_no_namesake(module: str, folder: str) -> None:
    """Python imports a name once, so two jobs in one process would both get the module of the first."""
    wanted, loaded = PathFinder.find_spec(module, [folder]), sys.modules.get(module)
    if not (wanted and wanted.origin and loaded):
        return
    origin = getattr(loaded, "__file__", None)
    if origin is None or os.path.realpath(origin) != os.path.realpath(wanted.origin):
        raise Refused(
            f"{wanted.origin} cannot be imported, since this process has another module {module}, "
            f"from {origin or 'Python itself'}. Rename one of them."
        )


def modules_of(name: str, called: AnyFunction) -> tuple[ModuleType | None, ModuleType | None]:
    """Find the module that names a function, and the one that defines it."""
    return sys.modules.get(name.partition(":")[0]), inspect.getmodule(definition_of(called))


def text_digest(name: str, called: AnyFunction) -> str | None:
    """Digest the modules that name and define a function, or return None if its text cannot be found.

    A notebook's module has no text, so there the function's own stands in.
    """
    texts = []
    for part in (*modules_of(name, called), definition_of(called)):
        with suppress(OSError, TypeError):
            texts.append(inspect.getsource(part) if part else "")
    return hashlib.sha256(ascii(texts).encode()).hexdigest() if any(texts) else None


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
        """Match each parameter with a column of the table or the source. Any other must be bound or have a default."""
        in_table = {column.name: column for column in table}
        in_source = {column: pa.field(SOURCE_PREFIX + column, kind) for column, kind in source.items()}
        prefixed = {_OF_THE_SOURCE + column: field for column, field in in_source.items()}
        prefixed |= {_OF_THE_TABLE + column: field for column, field in in_table.items() if source}
        columns = {}
        positional = 0
        for parameter in _open_parameters(called):
            sides = (in_table, in_source, prefixed)
            found = [side[match] for side in sides if (match := matching_name(parameter.name, side))]
            has_default = parameter.default is not parameter.empty
            if found and has_default:
                raise Refused(
                    f"{name} has a default for {parameter.name}, which is also a column. Remove the default to be "
                    "given the column. To keep the value, bind it with functools.partial or rename the parameter."
                )
            if not (found or has_default):
                raise Refused(
                    f"{name} has a parameter {parameter.name}, which is no column. "
                    f"{nearest(parameter.name, [*in_table, *in_source])} "
                    "Name each parameter after the column that it takes."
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
        named = {parameter: matching_name(parameter, in_source) for parameter in columns}
        source_names = {
            parameter: column
            for parameter, column in named.items()
            if column and (in_source[column] not in explicit or columns[parameter] == in_source[column])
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
    bound = bound_names(called)
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [parameter for parameter in parameters if parameter.kind not in variadic and parameter.name not in bound]


def common_type(kinds: Iterable[pa.DataType]) -> pa.DataType | None:
    """Find a type for values of all these types, or None if they are of different families, as text and numbers are."""
    schemas = [pa.schema({"result": kind}) for kind in (pa.null(), *kinds)]
    try:
        [kind] = pa.unify_schemas(schemas, promote_options="permissive").types
    except pa.ArrowException:
        return None
    if pa.types.is_decimal128(kind):
        return pa.decimal128(_MOST_DIGITS, kind.scale)
    return None if pa.types.is_null(kind) else kind
