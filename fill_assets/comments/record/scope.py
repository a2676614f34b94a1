"""The part of the comments that a plan or a prepare covers: all, one docket or one agency."""

from dataclasses import dataclass

from fill_assets.advice import Advice, Option
from fill_assets.errors import UsageError
from fill_assets.scope import as_segment


@dataclass(frozen=True, order=True)
class PlanScope:
    kind: str = "all"
    value: str = ""

    @classmethod
    def of(cls, docket: str | None, agency: str | None) -> "PlanScope":
        if docket is not None and agency is not None:
            raise UsageError(Advice("Both {} and {} are given.", Option("docket"), Option("agency")), "Give one.")
        for kind, value in (("docket", docket), ("agency", agency)):
            if value is not None:
                if not value.strip():
                    raise UsageError(f"--{kind} is empty. Name one, or leave the flag out to cover everything.")
                return cls(kind, value.strip())
        return cls()

    @property
    def key(self) -> str:
        return f"{self.kind}={as_segment(self.value)}" if self.value else self.kind

    def __str__(self) -> str:
        return f"{self.kind} {self.value}" if self.value else "everything"
