"""Profiles: which columns a fill covers."""

import difflib
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from fill_assets.comments.record import columns as c
from fill_assets.errors import Refused
from fill_assets.request import DEFAULT_PROFILE
from fill_assets.state.spec import MOST_COLUMNS
from fill_assets.storage.files import read_typed_text

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


@dataclass(frozen=True)
class Profile:
    name: str
    columns: tuple[str, ...]
    attributes: dict[str, str] = field(default_factory=dict)
    """For each column that is not built in, its attribute."""

    def same_columns(self, other: "Profile") -> bool:
        return set(self.columns) == set(other.columns) and self.attributes == other.attributes


BUILT_IN = {"all": Profile("all", c.FILL_COLUMNS), "attachments": Profile("attachments", (c.ATTACHMENTS,))}


def load_profile(name: str | None, folder: Path | None = None) -> Profile:
    """A built-in profile, the path of a TOML file, or the name of one in `folder`."""
    name = name or DEFAULT_PROFILE
    if name in BUILT_IN:
        return BUILT_IN[name]
    candidates = [Path(name).expanduser(), *([folder / f"{name}.toml"] if folder else [])]
    path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if path is None:
        raise Refused(f"There is no profile {name!r}. Give {', '.join(BUILT_IN)}, or the path of a TOML file.")
    mapping = _read_mapping(path)
    for column, attribute in mapping.items():
        if problem := _problem(column, attribute):
            raise Refused(f"{path}: {problem}.")
    extra = {column: str(attribute) for column, attribute in mapping.items() if column not in c.FILL_COLUMNS}
    return Profile(path.name if path.stem in BUILT_IN else path.stem, tuple(mapping), extra)


def unknown_attribute(attribute: str, given: Collection[str]) -> Refused:
    """The refusal of an attribute that no comment states, with the names nearest to it."""
    names = {name.lower(): name for name in {*c.ATTRIBUTE_TYPES, *given} - c.CONTACT_ATTRIBUTES}
    nearest = difflib.get_close_matches(attribute.lower().replace("_", ""), names, n=3, cutoff=0.4)
    hint = f"The nearest names are {', '.join(names[name] for name in nearest)}" if nearest else "Check its spelling"
    return Refused(f"No comment states an attribute {attribute!r}. {hint}; correct the profile.")


def _read_mapping(path: Path) -> dict[str, object]:
    try:
        document = tomllib.loads(read_typed_text(path).replace("\N{NO-BREAK SPACE}", " "))
    except tomllib.TOMLDecodeError as error:
        raise Refused(f'{path} is not valid TOML: {error}. Write each line as column = "attribute".') from None
    mapping = document.get("columns")
    if not isinstance(mapping, dict) or not mapping:
        raise Refused(f'{path} maps no column. Add a [columns] table with lines such as tracking_nbr = "trackingNbr".')
    if len(mapping) > MOST_COLUMNS:
        raise Refused(f"{path} maps {len(mapping)} columns, and the limit is {MOST_COLUMNS}. Split it.")
    return mapping


def _problem(column: str, attribute: object) -> str | None:
    if not _NAME.fullmatch(column) or column.lower() == "key":
        return f"{column!r} cannot be a fill column. Use letters, digits and _, starting with a letter, and not `key`"
    if not isinstance(attribute, str) or not _NAME.fullmatch(attribute):
        return f"{column} is mapped to {attribute!r}. Give an attribute's name in quotes, without spaces"
    if attribute.lower() in {name.lower() for name in c.CONTACT_ATTRIBUTES}:
        return f"{attribute} is a contact attribute, and a staged read is public. Remove it"
    if attribute == "comment":
        return "a part keeps only the digest of the body. Remove the attribute `comment`"
    if column.lower() in c.NEVER_FILLED:
        return f"{column} belongs to other jobs and is never filled. Remove it"
    if column in c.FILL_COLUMNS and c.MAPPED.get(column) != attribute:
        return f"{column} is built in and cannot come from {attribute}. Use the profile `all` for it"
    return None
