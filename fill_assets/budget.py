"""A command's budget of memory, and the limits that follow from it."""

from dataclasses import dataclass

DEFAULT = 2_000_000_000
_FOR_A_THREAD = 500_000_000
"""For its bucket of keys or its row group, with the copies that are made on the way."""
_FOR_AN_ANSWER = 125_000_000


@dataclass(frozen=True)
class Budget:
    memory: int = DEFAULT

    def threads(self, cores: int) -> int:
        """Beyond the default, half of the memory may go to more threads."""
        extra = max(0, self.memory - DEFAULT)
        for_threads = min(self.memory, DEFAULT) + extra // 2
        return min(cores, for_threads // _FOR_A_THREAD)

    def unspilled(self, cores: int) -> int:
        """The bytes that prepare may hold rather than spill. A quarter is left to the allocator."""
        return max(0, self.memory - max(DEFAULT, self.threads(cores) * _FOR_A_THREAD)) * 3 // 4

    @property
    def for_duckdb(self) -> int:
        return self.memory // 2

    @property
    def in_flight(self) -> int:
        """The bytes of changes that may be on their way to a cluster. As many come back as pre-images."""
        return self.memory // 4

    @property
    def answers(self) -> int:
        """How many of a cluster's answers may be on their way at once."""
        return self.memory // _FOR_AN_ANSWER
