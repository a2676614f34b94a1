"""What a running step tells the operator: results on stdout, progress on stderr."""

import io
import json
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from inflection import pluralize
from tqdm import tqdm

from fill_assets.advice import Text
from fill_assets.secrecy import redact

Advance = Callable[[int], object]

_PLAIN_LINE = "{desc}: {n_fmt}/{total_fmt}{unit} ({percentage:.0f}%), {rate_noinv_fmt}, ETA {remaining}"
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(9), *range(11, 32), *range(127, 160))}

tqdm.set_lock(threading.RLock())


class _Lines(io.StringIO):
    """Turns each redraw of a progress bar into a line of its own."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


def counted(count: int, noun: str) -> str:
    """A count with its noun: "1 row", "1,200 rows", "2 data files"."""
    return f"{count:,} {noun if count == 1 else pluralize(noun)}"


def counted_are(count: int, noun: str) -> str:
    """A count as the subject of a sentence: "1 row is", "1,200 rows are"."""
    return f"{counted(count, noun)} {'is' if count == 1 else 'are'}"


def printable(text: str) -> str:
    """Text with no secret in it, and nothing that a terminal would obey."""
    return redact(text).translate(_CONTROLS)


@dataclass(frozen=True, kw_only=True)
class Reporter:
    as_json: bool = False
    """Stdout then has only a command's result, as data."""

    def say(self, text: Text) -> None:
        stream = sys.stderr if self.as_json else sys.stdout
        tqdm.write(printable(str(text)), file=stream)
        stream.flush()

    def warn(self, text: Text) -> None:
        self.say(text)

    def result(self, data: Callable[[], object], text: str = "") -> None:
        """What a command has found or done."""
        if self.as_json:
            print(redact(json.dumps(data(), indent=2)), flush=True)
        elif text:
            self.say(text)

    def stop_if_asked(self) -> None:
        """Raise if the operator has asked for a stop in some way other than a signal. It precedes each commit."""

    @contextmanager
    def progress(self, step: str, total: int, unit: str) -> Iterator[Advance]:
        """Show rate and ETA once a step has run for a second: a bar on a terminal, plain lines elsewhere."""
        terminal = sys.stderr.isatty()
        with tqdm(
            desc=step,
            total=total,
            unit=f" {unit}",
            unit_scale=True,
            smoothing=0,
            miniters=1,
            delay=1,
            file=sys.stderr if terminal else _Lines(),
            mininterval=0.2 if terminal else 10,
            bar_format=None if terminal else _PLAIN_LINE,
        ) as bar:
            yield bar.update
