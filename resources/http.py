"""HTTP sessions with a timeout and with back-off."""

from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from resources.settings import number

_BUSY = (429, 500, 502, 503, 504, 520, 521, 522, 523, 524)


class _Patient(HTTPAdapter):
    def send(self, request: requests.PreparedRequest, *args: Any, **kwargs: Any) -> requests.Response:
        return super().send(request, *args, **{**kwargs, "timeout": number("FILL_HTTP_TIMEOUT", 60)})


def retries() -> int:
    return int(number("FILL_RETRIES", 6))


def with_back_off(session: requests.Session, repeatable: tuple[str, ...]) -> requests.Session:
    """Repeat only the `repeatable` methods: a commit must never be sent again behind its caller's back."""
    retry = Retry(
        total=retries(), backoff_factor=0.25, status_forcelist=_BUSY, allowed_methods=repeatable, raise_on_status=False
    )
    for scheme in ("http://", "https://"):
        session.mount(scheme, _Patient(max_retries=retry))
    return session
