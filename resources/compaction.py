"""R2's compaction of one table. Every change is confirmed by reading the table-level setting back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar
from urllib.parse import quote, urlsplit

import msgspec
import requests

from fill_assets.environment import required, variable
from fill_assets.errors import Refused
from fill_assets.storage.formats import Format
from fill_assets.storage.http import JsonApi, wait_until_none

_OFF = "disabled"


@dataclass(frozen=True)
class Setting:
    FORMAT: ClassVar[Format] = Format(1, "Set the table's compaction by hand, then delete it.")

    state: str
    target_size_mb: int | str | None = None


class _Status(msgspec.Struct):
    state: str
    target_size_mb: int | str | None = None
    next_eligible_reason: str | None = None


class _Config(msgspec.Struct):
    compaction: _Status | None = None


class _Result(msgspec.Struct):
    maintenance_config: _Config


class _Envelope(msgspec.Struct):
    success: bool


class _Answer(_Envelope):
    result: _Result


class Compaction:
    def __init__(self, table: str) -> None:
        self.table = table
        namespace, _, name = table.rpartition(".")
        self._url = f"{_bucket_url()}/namespaces/{quote(namespace)}/tables/{quote(name)}/maintenance-configs"
        self._api = JsonApi("Cloudflare's maintenance API", "R2_CATALOG_TOKEN")

    def setting(self) -> Setting:
        status = self._status()
        return Setting(status.state, status.target_size_mb)

    def turn_off(self, say: Callable[[str], None]) -> None:
        """The caller stores `setting()` first, where a crash cannot lose it."""
        if self._status().state != _OFF:
            self._call("POST", {"compaction": {"state": _OFF}})

        def at_work() -> str | None:
            status = self._status()
            if status.state != _OFF:
                raise Refused(f"Compaction of {self.table} is {status.state} after it was turned off. Rerun.")
            return "a compaction in progress" if status.next_eligible_reason == "running" else None

        wait_until_none(at_work, say)

    def restore(self, saved: Setting) -> None:
        if self.setting() != saved:
            given = {name: value for name, value in vars(saved).items() if value is not None}
            self._call("POST", {"compaction": given})
        if (found := self.setting()) != saved:
            raise Refused(f"Compaction of {self.table} is {vars(found)}, expected {vars(saved)}. Rerun to restore it.")

    def _status(self) -> _Status:
        """A table with no setting of its own follows the catalog's, and with neither it is not compacted."""
        if own := self._api.parse(self._call("GET"), _Answer).result.maintenance_config.compaction:
            return own
        answer = self._api.call("GET", f"{_bucket_url()}/maintenance-configs", missing_ok=True)
        return (answer.ok and self._api.parse(answer, _Answer).result.maintenance_config.compaction) or _Status(_OFF)

    def _call(self, method: str, body: object = None) -> requests.Response:
        answer = self._api.call(method, self._url, body)
        if not self._api.parse(answer, _Envelope).success:
            raise Refused(f"Cloudflare reported no success for {method} {self._url}. Check the token, and rerun.")
        return answer


def _bucket_url() -> str:
    if given := variable("R2_MAINTENANCE_URL"):
        return given.rstrip("/")
    uri = required("R2_CATALOG_URI", "turning compaction off")
    match urlsplit(uri).path.strip("/").split("/"):
        case [account, bucket]:
            return f"https://api.cloudflare.com/client/v4/accounts/{account}/basin-catalog/{bucket}"
    raise Refused(f"R2_CATALOG_URI is {uri}, expected it to end in /<account>/<bucket>. Or set R2_MAINTENANCE_URL.")
