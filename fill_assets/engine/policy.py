"""What a table's site demands of a fill. The engine asks, and knows no site."""

from typing import Protocol


class Policy(Protocol):
    """`from_archive` says that the fill's source is one that its receipt marks with `needs_lock`."""

    def needs_lock(self, from_archive: bool) -> bool: ...

    def require_lock(self, from_archive: bool) -> None:
        """Refuse to commit, unless no lock is needed or it is held."""

    def require_allowed(self, from_archive: bool) -> None:
        """Refuse a table that may not be filled."""
