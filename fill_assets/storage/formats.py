"""A stored format: its name, its own version, and the way out when a file of it is damaged."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fill_assets.advice import Text
from fill_assets.errors import Refused

VERSION_KEY = "format_version"


class Damaged(Refused):
    """A file that this tool stored is not as it was written."""


@dataclass(frozen=True)
class Format:
    """This release writes `version`, and reads every version from 1 up to it. docs/reference/formats.md lists them."""

    version: int
    remedy: Text
    sealed: bool = False
    """A JSON record carries a checksum of its own content."""
    upgrade: Callable[[dict[str, Any], int], dict[str, Any]] | None = None
    """Takes the fields of a JSON record in an earlier format, and that format's number. It gives today's fields."""

    def require_readable(self, found: object, place: object) -> int:
        if str(found) not in map(str, range(1, self.version + 1)):
            raise Refused(
                f"{place} has format version {found}, and this release reads up to version {self.version}. "
                "Upgrade fill-comment-fields, or check that it wrote this file."
            )
        return int(str(found))

    def damaged(self, place: object, cause: str) -> Damaged:
        return Damaged(f"{place} is damaged ({cause}).", self.remedy)
