"""A seeded archive of invented comments, with refetched copies, conflicts and withheld attachments."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fill_assets.comments.record.columns import UNMAPPED_TYPES
from fill_assets.settings import ARCHIVE_ROOT

_AGENCIES = {"EPA": 8, "FDA": 4, "CMS": 3, "FWS": 3, "DOT": 1, "OSHA": 1}
_WORDS = "the rule would affect water air cost small business health we urge agency to review support oppose".split()  # noqa: SIM905


def write_archive(folder: Path, comments: int, seed: int = 0) -> None:
    for key, body in objects(comments, seed):
        path = folder / key
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(body)


def objects(comments: int, seed: int) -> Iterator[tuple[str, bytes]]:
    rng = random.Random(seed)
    for number in range(comments):
        [agency] = rng.choices(list(_AGENCIES), list(_AGENCIES.values()))
        docket = f"{agency}-{rng.randint(2018, 2024)}-{rng.randint(1, 3):04d}"
        comment = _comment(rng, agency, docket, f"{docket}-{number:06d}")
        stem = f"{ARCHIVE_ROOT}/{agency}/{docket}/text-{docket}/comments/{comment['data']['id']}"
        yield f"{stem}.json", json.dumps(comment).encode()
        if number % 25 == 7:
            attributes = comment["data"]["attributes"]
            if number % 100 == 7:
                attributes["subtype"] = "Mass Mail Campaign"
            elif number % 100 == 32:
                attributes["modifyDate"] = "2025-06-01T00:00:00Z"
            yield f"{stem}(1).json", json.dumps(comment).encode()
        if number % 1000 == 500:
            yield f"{stem}-empty.json", b""
            yield f"{stem}_UNAVAILABLE", b""


def _comment(rng: random.Random, agency: str, docket: str, comment_id: str) -> dict[str, Any]:
    day = f"{docket.split('-')[1]}-{rng.randint(1, 12):02d}-{rng.randint(1, 28):02d}"
    named = rng.random() < 0.6
    attributes = dict.fromkeys(UNMAPPED_TYPES) | {
        "agencyId": agency,
        "docketId": docket,
        "commentOn": f"09000064{rng.getrandbits(32):08x}",
        "commentOnDocumentId": f"{docket}-0001",
        "originalDocumentId": None,
        "category": rng.choice(["Individual", "Industry", None]),
        "comment": " ".join(rng.choices(_WORDS, k=rng.randint(10, 120))),
        "displayProperties": [{"name": "pageCount", "label": "Page Count", "tooltip": "Pages in the content file"}],
        "documentType": "Public Submission",
        "duplicateComments": rng.choice([0, 1, 1, 1, 40]),
        "firstName": f"Given{rng.randrange(500)}" if named else None,
        "lastName": f"Family{rng.randrange(2000)}" if named else None,
        "organization": None if named else f"Organization {rng.randrange(200)}",
        "email": "someone@example.org" if named else None,
        "modifyDate": f"{day}T{rng.randrange(24):02d}:{rng.randrange(60):02d}:00Z",
        "postedDate": f"{day}T05:00:00Z",
        "receiveDate": f"{day}T04:00:00Z",
        "objectId": f"09000064{rng.getrandbits(32):08x}",
        "openForComment": False,
        "pageCount": rng.randint(1, 9),
        "subtype": "Public Comment",
        "title": f"Comment on {docket}-0001",
        "trackingNbr": f"t{rng.getrandbits(40):010x}",
        "withdrawn": False,
    }
    url = f"https://api.example.org/v4/comments/{comment_id}"
    related = {"attachments": {"links": {"self": f"{url}/relationships/attachments", "related": f"{url}/attachments"}}}
    data = {
        "id": comment_id,
        "type": "comments",
        "links": {"self": url},
        "attributes": attributes,
        "relationships": related,
    }
    attachments = [_attachment(rng, comment_id, index) for index in range(rng.choice([0, 0, 0, 0, 1, 2]))]
    return {"data": data, **({"included": attachments} if attachments else {})}


def _attachment(rng: random.Random, comment_id: str, index: int) -> dict[str, Any]:
    url = f"https://downloads.example.org/{comment_id}/attachment_{index + 1}.pdf"
    attributes: dict[str, Any] = {"title": f"Attachment {index + 1}", "docOrder": index + 1}
    if rng.random() < 0.15:
        attributes |= {"fileFormats": None, "restrictReasonType": "Copyrighted", "restrictReason": "Copyrighted"}
    else:
        attributes["fileFormats"] = [{"fileUrl": url, "format": "pdf", "size": rng.randrange(10**4, 10**7)}]
    return {"id": f"{comment_id}-{index}", "type": "attachments", "attributes": attributes}
