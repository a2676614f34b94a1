"""A stored format: its name, its own version, and the way out when a file of it is damaged."""

from dataclasses import dataclass

from fill_assets.errors import Refused

VERSION_KEY = "format_version"


class Damaged(Refused):
    """A file that this tool stored is not as it was written."""


@dataclass(frozen=True)
class Format:
    """This release writes `version`, and reads every version from 1 up to it. docs/formats.md lists them."""

    version: int
    remedy: str
    sealed: bool = False
    """A JSON record carries a checksum of its own content."""

    def require_readable(self, found: object, source: object) -> int:
        if str(found) not in map(str, range(1, self.version + 1)):
            raise Refused(
                f"{source} has format version {found}, and this release reads up to version {self.version}. "
                "Upgrade fill-comment-fields, or check that it wrote this file."
            )
        return int(str(found))

    def damaged(self, source: object, cause: str) -> Damaged:
        return Damaged(f"{source} is damaged ({cause}). {self.remedy}")
