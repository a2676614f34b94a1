"""Comments that a person has reviewed and left out. An exclusion holds only while the comment is unchanged."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fill_assets.comments.record.columns import compact_json
from fill_assets.errors import Refused
from fill_assets.storage.files import read_typed_text

if TYPE_CHECKING:
    from resources.archive import Archive

_FORM = 'Write a JSON list of {"comment_id": ..., "canonical_sha256": ..., "reason": ...}.'


@dataclass(frozen=True)
class Exclusion:
    comment_id: str
    canonical_sha256: str
    reason: str


KNOWN = (
    Exclusion("CFTC-2026-0595-0003", "93af6b5e3be69accb8a9ce4513804735b3b159e2975db725ed0cca104cad2250", "a test"),
    Exclusion("CFTC-2026-0595-0005", "06626affcedb48539892bd4bd54e7f52e96ff6c246ac0f404781e9bd1d89a17c", "a test"),
)


def load_exclusions(path: Path | None) -> dict[str, str]:
    """The reviewed digest of each excluded comment."""
    try:
        listed = KNOWN if path is None else msgspec.json.decode(read_typed_text(path), type=list[Exclusion])
    except msgspec.DecodeError as error:
        raise Refused(f"{path} is no list of exclusions: {error}. {_FORM}") from None
    digests: dict[str, str] = {}
    for entry in listed:
        comment_id, digest = entry.comment_id.strip(), entry.canonical_sha256.strip().lower()
        if digests.setdefault(comment_id, digest) != digest:
            raise Refused(f"{path} lists {comment_id} twice, with different digests. Keep the reviewed one.")
    return digests


def require_unchanged(archive: "Archive", reviewed: dict[str, str], id_by_key: dict[str, str]) -> None:
    """Fetch the listed comments again: a part keeps too little to digest the whole object."""

    def refuse(key: str, found: str) -> None:
        raise Refused(
            f"The excluded comment {id_by_key[key]} has changed since its review: {key} is now {found}, expected the "
            f"digest {reviewed[id_by_key[key]]}. Review it again, then update or remove its exclusion."
        )

    def compare(key: str, etag: str, body: bytes) -> None:
        try:
            digest = hashlib.sha256(compact_json(json.loads(body)).encode()).hexdigest()
        except ValueError:
            digest = "not JSON"
        if digest != reviewed[id_by_key[key]]:
            refuse(key, digest)

    if id_by_key:
        archive.fetch(id_by_key, compare, refuse)
