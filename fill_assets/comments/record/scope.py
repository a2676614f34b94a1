"""The part of the comments that a plan or a prepare covers: all, one docket or one agency."""

from dataclasses import dataclass
from urllib.parse import quote, unquote

from fill_assets.comments.record.columns import AGENCY, DOCKET
from resources.errors import UsageError


def as_segment(text: str) -> str:
    """Any text as a file name, or a part of a Dagster partition key (where `...` means a range)."""
    return quote(text, safe="").replace(".", "%2E")


@dataclass(frozen=True)
class Scope:
    kind: str = "all"
    value: str = ""

    @classmethod
    def of(cls, docket: str | None, agency: str | None) -> "Scope":
        if docket is not None and agency is not None:
            raise UsageError("Both --docket and --agency are given. Give one.")
        for kind, value in (("docket", docket), ("agency", agency)):
            if value is not None:
                if not value.strip():
                    raise UsageError(f"--{kind} is empty. Name one, or leave the flag out to cover everything.")
                return cls(kind, value.strip())
        return cls()

    @classmethod
    def from_key(cls, key: str) -> "Scope":
        kind, _, value = key.partition("=")
        if key != "all" and not (kind in ("docket", "agency") and value):
            raise UsageError(f"{key!r} is no scope. Use all, docket=<id> or agency=<code>.")
        return cls(kind, unquote(value))

    @property
    def key(self) -> str:
        return f"{self.kind}={as_segment(self.value)}" if self.value else self.kind

    @property
    def column(self) -> str | None:
        return {"docket": DOCKET, "agency": AGENCY}.get(self.kind)
