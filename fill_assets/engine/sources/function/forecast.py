"""A dry run's sample of a function's calls, and the cost of all of them that it suggests. No I/O."""

import math
import threading
from collections import defaultdict
from statistics import median_low

from fill_assets.engine.sources.function.settings import Settings

SAMPLE_ROWS = 16
_SMALL_BATCH = 2


class Forecaster:
    def __init__(self, settings: Settings) -> None:
        self._batch, self._concurrency = settings.batch or 1, settings.concurrency
        self.first_sizes = [min(self._batch, _SMALL_BATCH)] * 2
        """The sample begins with two small batches, which tell the cost of a call from that of a row."""
        self.calls = 0
        self._rows = 0
        self._timings = defaultdict[int, list[float]](list)
        self._mutex = threading.Lock()

    def sample(self, rows: int) -> int:
        """Count rows that a real fill would call for, and return how many of them to call for now."""
        with self._mutex:
            sample_left = max(0, SAMPLE_ROWS - self._rows)
            self._rows += rows
            self.calls += math.ceil(rows / self._batch)
        return min(rows, sample_left)

    def note_call(self, rows: int, seconds: float) -> None:
        with self._mutex:
            self._timings[rows].append(seconds)

    @property
    def seconds(self) -> float:
        """The median leaves out a first call that loads a model."""
        if not self._timings:
            return 0
        few, many = min(self._timings), max(self._timings)
        quick, slow = median_low(self._timings[few]), median_low(self._timings[many])
        per_row = slow / many if few == many else max(0, slow - quick) / (many - few)
        per_call = max(0, quick - few * per_row)
        return (self.calls * per_call + self._rows * per_row) / min(self._concurrency, self.calls)
