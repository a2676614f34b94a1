"""The errors an operator sees, and their exit codes."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fill_assets.advice import Advice, Command, Option, Text, Wording, in_the_shell
from fill_assets.secrecy import redact

INTERRUPTED = "Interrupted. Nothing is lost; run the same command again."

_FULL_DISK = re.compile("No space left|disk is full|File too large|Dis[ck] quota exceeded|No usable temporary dir")
_FULL_MEMORY = re.compile("(out of|not enough|insufficient|allocate) memory|bad_alloc|alloc of size", re.IGNORECASE)
_NO_DESCRIPTORS = re.compile("Too many open files", re.IGNORECASE)


class FillError(Exception):
    """A stop whose message names the cause and the next step. It is shown without a traceback."""

    exit_code = 1

    def __init__(self, *sentences: Text) -> None:
        self.advice = Advice.joined(*sentences)
        super().__init__(self.worded(in_the_shell))

    @property
    def next_steps(self) -> list[Option | Command]:
        """The commands and options that the message names."""
        return list(self.advice.steps())

    def worded(self, wording: Wording) -> str:
        return redact(self.advice.worded(wording))


class FillWarning(UserWarning):
    """A fill went on, and there is something that its caller should know."""


class Refused(FillError):
    """The input or the table is not what the step needs, or a check failed."""


class OutOfMemory(Refused):
    """No batch is to blame, but the same command would fail again until it has more memory or asks for less."""


class StorageError(FillError):
    """A file of the table could not be read or written, for a cause that does not pass."""


class UsageError(FillError):
    """The command was given arguments it cannot use."""

    exit_code = 2


class Unfinished(FillError):
    """The step stopped cleanly with work left."""

    exit_code = 3


class Outage(Unfinished):
    """A store, a catalog or a disk failed for longer than the retries last. No batch is to blame."""

    @classmethod
    def of(cls, what: str, cause: str) -> "Outage":
        return cls(f"Cannot {what}, even after retries ({cause}). Run the same command again once that has passed.")


class TransportError(Unfinished):
    """A source did not answer, even after retries."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit in one of ours."""
    return (redact(str(error)).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")


def is_out_of_memory(error: BaseException) -> bool:
    """Codecs and Thrift report a failed allocation as any other error."""
    return isinstance(error, MemoryError) or bool(_FULL_MEMORY.search(str(error)))


def is_disk_full(error: BaseException) -> bool:
    return bool(_FULL_DISK.search(str(error)))


def is_passing(error: Exception) -> bool:
    """Nothing is to blame but the moment or the machine, so the same command resumes."""
    return isinstance(as_fill_error(error), Unfinished | OutOfMemory)


def is_out_of_descriptors(error: BaseException) -> bool:
    """Libraries keep the system's words for it, but seldom its number."""
    return bool(_NO_DESCRIPTORS.search(str(error)))


def is_the_machines(error: BaseException) -> bool:
    """Memory, disk or descriptors have run out, so no file, query or batch is to blame."""
    return is_out_of_memory(error) or is_disk_full(error) or is_out_of_descriptors(error)


def out_of_descriptors() -> Unfinished:
    return Unfinished(
        "Too many open files: this process has reached the system's limit on files and connections.",
        "Raise it, as with `ulimit -n 4096`, and run the same command again.",
    )


def is_undecodable(error: BaseException) -> bool:
    """A decoder's error is about the bytes, and not about this machine. The system's own errors have a number."""
    of_the_bytes = isinstance(error, ValueError) or (isinstance(error, OSError) and error.errno is None)
    return of_the_bytes and not is_the_machines(error)


@contextmanager
def plain_os_errors() -> Iterator[None]:
    """Report a full disk or a forbidden path as an error of ours."""
    try:
        yield
    except OSError as error:
        raise as_fill_error(error) from None


def as_fill_error(error: Exception) -> FillError:
    """Any error as one message. A traceback is never shown, since a library's may quote a secret."""
    if isinstance(error, FillError):
        return error
    if is_out_of_descriptors(error):
        return out_of_descriptors()
    if is_out_of_memory(error):
        return OutOfMemory(
            f"This machine ran out of memory ({first_line(error)}).",
            Advice("Free some or lower {}, then rerun.", Option("memory")),
        )
    if is_disk_full(error):
        return Outage(f"{first_line(error)}. Check the disk's free space, then run the same command again.")
    if isinstance(error, OSError):
        return Refused(f"{first_line(error)}. Check the path, its permissions and free space, then rerun.")
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "fill_assets" in Path(frame.filename).parts] or frames
    where = f" at {Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else ""
    return Refused(
        f"An unexpected {type(error).__name__}{where} ({first_line(error)}).",
        Advice("{} says where the fill stands; if this recurs, please report it.", Command("status")),
    )


@contextmanager
def importing_the_site() -> Iterator[None]:
    """Name the cause when a host project's own `resources` hides ours."""
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "resources":
            raise
        raise Refused(
            "This fill needs the folder `resources` of fill-comment-fields, which a package of that name hides. "
            "Run it from an environment and a folder without that package."
        ) from None
