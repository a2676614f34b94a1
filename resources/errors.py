"""The errors an operator sees, their exit codes, and the scrubbing of secrets from their text."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = "Interrupted. Nothing is lost; run the same command again."

_SECRET_VARIABLE = re.compile(r"TOKEN|SECRET|PASSWORD|CREDENTIAL$|ACCESS_KEY_ID")
_SHORTEST_SECRET = 8


class FillError(Exception):
    """A stop whose message names the cause and the next step. It is shown without a traceback."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class Refused(FillError):
    """The input or the table is not what the step needs, or a check failed."""


class StorageError(FillError):
    """A file of the table could not be read or written, even after retries."""


class UsageError(FillError):
    """The command was given arguments it cannot use."""

    exit_code = 2


class Unfinished(FillError):
    """The step stopped cleanly with work left."""

    exit_code = 3


def redact(text: str) -> str:
    """Replace the value of each secret variable with its name: servers echo what they were sent."""
    for name, value in os.environ.items():
        if len(value.strip()) >= _SHORTEST_SECRET and _SECRET_VARIABLE.search(name):
            text = text.replace(value.strip(), f"<{name}>")
    return text


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit in one of ours."""
    return (redact(str(error)).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")


@contextmanager
def plain_os_errors() -> Iterator[None]:
    """Report a full disk or a forbidden path as a refusal."""
    try:
        yield
    except OSError as error:
        raise Refused(f"{first_line(error)}. Check the path, its permissions and free space, then rerun.") from None


def require_version(found: object, supported: int, what: object) -> None:
    """Refuse a stored file in a format that this release does not read."""
    if str(found) != str(supported):
        raise Refused(
            f"{what} has format version {found}, and this release reads version {supported}. "
            "Upgrade fill-comment-fields, or check that it wrote this file."
        )
