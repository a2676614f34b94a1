"""Small comments, and the rows that they stand for."""

import json

from fill_assets.examples.comments.sandbox import SCHEMA

DATE = "2024-03-01T12:00:00Z"
LETTER = {"title": "Letter", "fileFormats": [{"fileUrl": "https://example.org/a.pdf", "format": "pdf", "size": 1}]}
WITHHELD = {"title": "Study", "fileFormats": None, "restrictReasonType": "Copyrighted"}
LETTER_JSON = '[{"title": "Letter", "formats": [{"url": "https://example.org/a.pdf", "format": "pdf", "size": 1}]}]'
BOTH_JSON = LETTER_JSON[:-1] + ', {"title": "Study", "formats": null, "restrictReasonType": "Copyrighted"}]'


def source(comment_id, attachments=(), **attributes):
    attributes = {"agencyId": "A", "docketId": "A-1", "modifyDate": DATE, "comment": "Body", **attributes}
    included = [{"type": "attachments", "attributes": attachment} for attachment in attachments]
    return json.dumps({"data": {"id": comment_id, "attributes": attributes}, "included": included}).encode()


def key(name, agency="A", docket="A-1"):
    return f"raw-data/{agency}/{docket}/text-{docket}/comments/{name}.json"


def row(comment_id, **cells):
    stated = {"docket_id": "A-1", "agency_code": "A", "modify_date": DATE, "comment": f"Body of {comment_id}"}
    return dict.fromkeys(SCHEMA.names) | stated | {"comment_id": comment_id, **cells}


def standard_row(file, number):
    """Rows 2 and 7 of each file are in the docket PILOT. Row 2 holds a list that the fill replaces."""
    return row(
        f"c{file}-{number:02d}",
        docket_id="PILOT" if number in (2, 7) else "A-1",
        title="Held title",
        attachments_json=LETTER_JSON if number == 2 else None,
        text_content=f"text {number}" if number % 3 == 0 else None,
    )


def standard_source(comment_id):
    attachments = [LETTER, WITHHELD] if comment_id.endswith("-02") else []
    title = "Read title" if comment_id.endswith(("0", "2", "7")) else "Held title"
    return source(comment_id, attachments, subtype=f"Subtype {comment_id}", duplicateComments=0, title=title)


def filled(before):
    """A standard row as the fill must leave it."""
    return before | {
        "subtype": f"Subtype {before['comment_id']}",
        "duplicate_comments": 0,
        "comment_reference_values_json": "{}",
        "attachments_json": before["attachments_json"] and BOTH_JSON,
    }


def in_order(rows):
    return sorted(rows, key=lambda cells: json.dumps(cells, sort_keys=True, default=str))
