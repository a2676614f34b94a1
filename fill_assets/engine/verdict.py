"""The result of a check, as a value: what was expected, what was found, and what to do."""

from dataclasses import dataclass

from fill_assets.advice import Advice, Text
from fill_assets.errors import Refused

NOTHING_COMMITTED = "Nothing was committed."


@dataclass(frozen=True)
class Verdict:
    name: str
    passed: bool
    expected: str
    found: str
    remedy: Text
    conclusive: bool = True
    """False when the check could not be made, which says nothing against what it checks."""

    @classmethod
    def compare(cls, name: str, expected: object, found: object, remedy: Text) -> "Verdict":
        return cls(name, expected == found, str(expected), str(found), remedy)

    def __str__(self) -> str:
        return str(self.advice)

    @property
    def advice(self) -> Text:
        if self.passed:
            return f"Check {self.name} passed: {self.found}."
        if not self.conclusive:
            return Advice.joined(f"Check {self.name} could not be made: {self.found}.", self.remedy)
        return Advice.joined(f"Check {self.name} failed: expected {self.expected}; found {self.found}.", self.remedy)

    def require(self) -> None:
        if not self.passed:
            raise CheckFailed(self)


class CheckFailed(Refused):
    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.advice)
        self.verdict = verdict

    def __reduce__(self) -> tuple[type, tuple[Verdict]]:
        return type(self), (self.verdict,)
