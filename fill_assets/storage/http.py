"""HTTP sessions with a timeout and with back-off."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import requests
from requests.adapters import BaseAdapter, HTTPAdapter
from urllib3.util import Retry

from fill_assets.environment import number, required
from fill_assets.errors import Refused, Unfinished, first_line

T = TypeVar("T")

_BUSY = (429, 500, 502, 503, 504, 520, 521, 522, 523, 524)


class _Timed(BaseAdapter):
    """Wraps an adapter, since one that signs requests cannot be replaced."""

    def __init__(self, adapter: BaseAdapter) -> None:
        self._adapter = adapter

    def send(self, request: requests.PreparedRequest, *args: Any, **kwargs: Any) -> requests.Response:
        return self._adapter.send(request, *args, **{**kwargs, "timeout": number("FILL_HTTP_TIMEOUT", 60)})

    def close(self) -> None:
        self._adapter.close()


def with_timeout(session: requests.Session) -> requests.Session:
    session.adapters = OrderedDict((prefix, _Timed(adapter)) for prefix, adapter in session.adapters.items())
    return session


def retries() -> int:
    """For the archive and the APIs of its site, whose libraries do their own retries."""
    return int(number("FILL_RETRIES", 6))


def _with_back_off(session: requests.Session, repeatable: tuple[str, ...]) -> requests.Session:
    retry = Retry(
        total=retries(), backoff_factor=0.25, status_forcelist=_BUSY, allowed_methods=repeatable, raise_on_status=False
    )
    for adapter in session.adapters.values():
        if isinstance(adapter, HTTPAdapter):
            adapter.max_retries = retry
    return with_timeout(session)


class JsonApi:
    """A bearer-token API whose calls can all be repeated safely."""

    def __init__(self, name: str, token_variable: str) -> None:
        self._name, self._token_variable = name, token_variable
        self._session = _with_back_off(requests.Session(), ("GET", "PUT", "POST"))
        self._session.headers["Authorization"] = f"Bearer {required(token_variable, name)}"

    def call(self, method: str, url: str, body: object = None, *, missing_ok: bool = False) -> requests.Response:
        try:
            answer = self._session.request(method, url, json=body)
        except (requests.RequestException, ValueError) as error:
            raise Refused(f"{self._name} does not answer ({first_line(error)}). Rerun when it does.") from None
        if answer.ok or (missing_ok and answer.status_code == 404):
            return answer
        remedy = {
            401: f"{self._token_variable} is wrong or has expired; set a new one",
            403: f"{self._token_variable} is read-only, lacks a permission or is rate-limited; use one that may write",
            404: "Check the names in that URL",
        }.get(answer.status_code, "Rerun later")
        raise Refused(f"{self._name} answered {answer.status_code} to {method} {url}. {remedy}.")

    def parse(self, answer: requests.Response, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(answer.content, type=kind)
        except msgspec.DecodeError as error:
            raise Refused(f"{self._name} gave an answer that cannot be confirmed ({error}). Rerun later.") from None


def wait_until_none(obstacle: Callable[[], str | None], say: Callable[[str], None]) -> None:
    """Poll until `obstacle` names nothing, for FILL_WAIT_MINUTES at most."""
    deadline = time.monotonic() + 60 * number("FILL_WAIT_MINUTES", 240)
    while found := obstacle():
        if time.monotonic() >= deadline:
            raise Unfinished(f"Gave up waiting for {found}. Rerun later, or raise FILL_WAIT_MINUTES.")
        say(f"Waiting for {found}.")
        time.sleep(number("FILL_POLL_SECONDS", 60))
