"""The launchpad's fields, which are made from the options of each command."""

from enum import StrEnum
from typing import Any, get_args

import dagster as dg

from fill_assets.request import Declared, Options

_AS_TEXT = ("expected_snapshot",)
"""The UI would round so large a number."""
_SIZES = ("memory", "batch_bytes")
TABLE = {
    "table": dg.Field(dg.Noneable(dg.StringSource), is_required=False, description="The table, as namespace.name."),
    "catalog": dg.Field(
        dg.Noneable(dg.StringSource), is_required=False, description="A catalog in pyiceberg's configuration."
    ),
}


def schema_of(*models: type[Options], **defaults: Any) -> dict[str, dg.Field]:
    """A step checks the values itself: if a config type refuses one, the launchpad shows a server's error."""
    declared = [option for model in models for option in model.declared()]
    return {option.name: _field(option, defaults.get(option.name, option.default)) for option in declared}


def _field(option: Declared, default: Any) -> dg.Field:
    kind, description = _type_of(option), str(option.field.description)
    if option.name in _AS_TEXT:
        description += " Put it in quotes."
    if default in (None, ()):
        return dg.Field(dg.Noneable(kind), is_required=False, description=description)
    return dg.Field(kind, default_value=default, description=description)


def _type_of(option: Declared) -> Any:
    annotation = option.field.annotation
    if option.name in _SIZES:
        return dg.Any
    if option.default == ():
        return dg.ScalarUnion(str, [str])
    for kind in (annotation, *get_args(annotation)):
        if isinstance(kind, type) and issubclass(kind, StrEnum):
            values = [member.value for member in kind]
            name = "OneOf_" + "_".join(values).replace("-", "_")  # The launchpad's error gives only this name.
            return _ENUMS.setdefault(name, dg.Enum(name, list(map(dg.EnumValue, values))))
        if kind in (bool, int, float) and option.name not in _AS_TEXT:
            return kind
    return dg.StringSource


_ENUMS: dict[str, dg.Enum] = {}
