"""The one policy by which a request to a store or a catalog is tried again, and which of a store's faults may pass."""

import errno
import random
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from tenacity import RetryCallState, Retrying, nap, retry_always, stop_after_attempt, wait_exponential
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from fill_assets.environment import number
from fill_assets.errors import Outage, first_line

T = TypeVar("T")

QUICK = 1
"""The retries that a store's library makes by itself, which spare a large upload from starting over for one part."""
FEW = 6
"""The retries, of a few seconds in all, for an error that is unlikely to pass."""
_DEFAULT = 12
"""Their pauses add up to at least 141 seconds."""
_PAUSE, _JITTER = wait_exponential(0.1, max=30), 0.25
_LONGEST_WAIT = 300
stops = ContextVar[tuple[threading.Event, ...]]("stops", default=())
"""Once any of these is set, nobody waits for this thread's work, as after Ctrl-C. It then retries nothing."""

_STATUS = re.compile(r"(?:HTTP status|status code:|\(code:) (\d{3})\b")
_BUSY = re.compile(
    r"InvalidPart\b|RequestTimeout|IncompleteBody|OperationAborted|SlowDown"
    "|SLOW_DOWN|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|database is locked"
)
"""Answers that come with no status, or with one that otherwise blames the request."""
_SILENCE = re.compile(
    "Connection(Closed)?Error|Connection (refused|reset)|Could not connect|timed out|NETWORK_CONNECTION"
    "|error sending request"
)
_BEFORE_THE_CAUSE = re.compile(r"^.*?Error performing .*? - ")
_DENIED = re.compile("ACCESS_DENIED|AccessDenied|AuthorizationPermissionMismatch|not authorized")
_MISCONFIGURED = re.compile(
    "NO_SUCH_BUCKET|NoSuchBucket|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|ExpiredToken|InvalidToken"
    "|PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ARGUMENT|PermanentRedirect|AuthorizationHeaderMalformed"
    "|(Credentials|Authentication|ParamValidation|Refresh|Sign)Error|ProfileNotFound|CERTIFICATE_VERIFY_FAILED"
)
_OF_THE_PATH = (errno.ENOENT, errno.EROFS, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.EMFILE)


@dataclass
class Endpoint:
    """A store or a catalog. What this command has seen of it decides for how long it is waited for."""

    has_answered: bool = False
    """Until it has, silence is as likely a wrong address, and is told within seconds."""
    is_down: bool = False
    """An outage has outlasted the retries, so the clean-up that follows does not wait for it again."""

    def ask(
        self,
        what: str,
        request: Callable[[], T],
        may_pass: Callable[[Exception], bool],
        other_retries: Callable[[Exception], int] = lambda _: 0,
        before_retry: Callable[[], None] = lambda: None,
    ) -> T:
        """Wait out an error that `may_pass`, or raise Outage. Any other is raised as it is, after `other_retries`."""

        def is_outage(error: Exception) -> bool:
            return may_pass(error) and (self.has_answered or _is_an_answer(error))

        def retries_for(error: Exception) -> int:
            if is_outage(error) and not self.is_down:
                return _retries()
            return FEW if may_pass(error) else other_retries(error)

        try:
            result = _retrying(request, retries_for, before_retry)
        except Exception as error:
            if is_outage(error):
                self.is_down = True
                raise Outage.of(what, _cause(error)) from None
            if may_pass(error) and _SILENCE.search(_text(error)):
                remedy = "Check its address and credentials, or run the same command again once it is up."
                raise Outage(f"Cannot {what}: the server does not answer ({_cause(error)}).", remedy) from None
            raise
        self.has_answered, self.is_down = True, False
        return result


def _retries() -> int:
    return int(number("FILL_RETRIES", _DEFAULT))


def _retrying(action: Callable[[], T], retries_for: Callable[[Exception], int], before_retry: Callable[[], None]) -> T:
    """Run `action` until it succeeds. Its error is raised once it has had the retries that such an error gets."""

    def again(attempt: RetryCallState) -> bool:
        error = _error_of(attempt)
        if _is_stopped():
            return False
        return isinstance(error, Exception) and attempt.attempt_number <= min(retries_for(error), _retries())

    def wait(attempt: RetryCallState) -> float:
        return _pause(attempt, retry_after(_error_of(attempt)))

    def before(attempt: RetryCallState) -> None:
        if attempt.attempt_number > 1:
            before_retry()

    return Retrying(retry=again, wait=wait, before=before, sleep=_sleep_unless_stopped)(action)


def _is_stopped() -> bool:
    return any(stop.is_set() for stop in stops.get())


def _sleep_unless_stopped(seconds: float) -> None:
    step = 1 if stops.get() else seconds
    while seconds > 0 and not _is_stopped():
        nap.sleep(min(step, seconds))
        seconds -= step


def attempts(asked_to_wait: Callable[[], float]) -> Iterator[int]:
    """The same policy, for a loop that judges each attempt itself. Yield the number of retries that are left."""
    most = 1 + _retries()
    for attempt in Retrying(
        retry=retry_always,
        stop=stop_after_attempt(most),
        wait=lambda attempt: _pause(attempt, asked_to_wait()),
        retry_error_callback=lambda _: None,
    ):
        with attempt:
            left = most - attempt.retry_state.attempt_number
        yield left


def _pause(attempt: RetryCallState, asked: float) -> float:
    return max(asked, _PAUSE(attempt) * random.uniform(1, 1 + _JITTER))


def _error_of(attempt: RetryCallState) -> BaseException | None:
    return attempt.outcome.exception() if attempt.outcome else None


def retry_after(error: BaseException | None) -> float:
    """The seconds that the server asked us to wait. pyarrow and obstore do not pass its headers on."""
    if error is None:
        return 0
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    else:
        headers = getattr(error if response is None else response, "headers", None) or {}
    with suppress(AttributeError, KeyError, InvalidHeader):
        asked = str({name.lower(): value for name, value in headers.items()}["retry-after"])
        seconds = float(asked) if re.fullmatch(r"\d+\.\d+", asked) else Retry().parse_retry_after(asked)
        return min(_LONGEST_WAIT, seconds)
    return 0 if error.__cause__ is error else retry_after(error.__cause__)


def status_of(error: BaseException | None) -> int | None:
    """The HTTP status with which a store answered, wherever its library has put it."""
    if error is None:
        return None
    if isinstance(response := getattr(error, "response", None), dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None) or getattr(error, "code", None)
    if isinstance(status, int):
        return status
    return int(found[1]) if (found := _STATUS.search(str(error))) else status_of(error.__cause__)


def _is_an_answer(error: BaseException) -> bool:
    return status_of(error) is not None or bool(_BUSY.search(_text(error)))


def _text(error: BaseException) -> str:
    return f"{type(error).__name__}: {error} {error.__cause__ or ''}"


def _cause(error: BaseException) -> str:
    """obstore begins with the whole URL, which would crowd out what went wrong."""
    cause, status = first_line(Exception(_BEFORE_THE_CAUSE.sub("", str(error)) or repr(error))), status_of(error)
    return f"HTTP {status}: {cause}" if status and str(status) not in cause else cause


def is_denied(error: BaseException) -> bool:
    return isinstance(error, PermissionError) or status_of(error) in (401, 403) or bool(_DENIED.search(str(error)))


def may_pass(error: BaseException) -> bool:
    """Whether time may mend a store's error. It may, unless the error blames the request, its path or its rights."""
    text = _text(error)
    if _BUSY.search(text):
        return True
    if is_denied(error) or _MISCONFIGURED.search(text):
        return False
    if isinstance(error, FileNotFoundError) or getattr(error, "errno", None) in _OF_THE_PATH:
        return False
    status = status_of(error)
    return status is None or status in (200, 408, 429) or (status >= 500 and status != 501)
