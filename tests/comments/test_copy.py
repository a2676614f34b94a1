import hashlib
import json

import pytest

from fill_assets.comments.record.copy import Unreadable, to_copy, to_table
from fill_assets.comments.record.shapes import may_replace
from tests.support.comments import BOTH_JSON, LETTER, LETTER_JSON, WITHHELD, source


def read(body, shape="s3"):
    [copy] = to_table([to_copy("key", "etag", body, shape)]).to_pylist()
    return copy


EVERY_CASE = [
    {
        "title": "Résumé",
        "fileFormats": [{"fileUrl": "u", "format": "pdf", "size": 0}, {"fileUrl": "", "format": "doc"}],
    },
    {"fileFormats": None, "restrictReason": "Why", "restrictReasonType": "Kind"},
    {"title": None, "fileFormats": [{"fileUrl": "v"}], "restrictReasonType": None, "restrictReason": ""},
    {"title": "Empty", "fileFormats": []},
]


def test_shape_s3_is_pinned():
    assert read(source("c", EVERY_CASE), "s3")["attachments_json"] == (
        '[{"title": "R\\u00e9sum\\u00e9", "formats": [{"url": "u", "format": "pdf", "size": 0}, '
        '{"url": null, "format": "doc", "size": null}]}, '
        '{"title": "", "formats": null, "restrictReasonType": "Kind", "restrictReason": "Why"}, '
        '{"title": null, "formats": [{"url": "v", "format": null, "size": null}], "restrictReason": ""}, '
        '{"title": "Empty", "formats": []}]'
    )


def test_shape_s2_is_pinned():
    assert read(source("c", EVERY_CASE), "s2")["attachments_json"] == (
        '[{"title": "R\\u00e9sum\\u00e9", "formats": [{"url": "u", "format": "pdf", "size": 0}]}, '
        '{"title": null, "formats": [{"url": "v", "format": null, "size": null}]}]'
    )
    assert read(source("c", [WITHHELD]), "s2")["attachments_json"] is None


def test_a_copy_keeps_values_as_stated_and_the_body_only_as_a_digest():
    body = source(
        "c", docketId='"A-1"', title="", subtype=" x ", comment="é", zip="1", city="B", fax=None, commentOn=None
    )
    copy = read(b"\xef\xbb\xbf" + body)
    assert (copy["docket_id"], copy["title"], copy["subtype"], copy["size"]) == ("A-1", "", " x ", len(body) + 3)
    assert (copy["comment_sha256"], copy["comment_length"]) == (hashlib.sha256("é".encode()).hexdigest(), 1)
    assert copy["attributes_json"] == '{"city":"B","zip":"1"}'
    assert copy["comment_reference_values_json"] == '{"commentOn": null}'


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (source("c", duplicateComments=True), "wrong type: duplicateComments is a boolean"),
        (source("c", duplicateComments=1.0), "wrong type: duplicateComments is a number"),
        (source("c", duplicateComments=2**31), "32-bit"),
        (source("c", title=7), "wrong type: title is an integer"),
        (source("c", comment=["x"]), "wrong type: comment is an array"),
        (source("c", [{"fileFormats": [{"size": "1"}]}]), "wrong type: in the attachments"),
        (source(7), "not a comment"),
        (source("c", title="\ud83d"), "not JSON"),
        (b'{"data": {"id": "\xff", "attributes": {}}}', "not JSON"),
        (b"[]", "not a comment"),
    ],
)
def test_a_wrong_value_refuses_the_object(body, reason):
    with pytest.raises(Unreadable, match=reason):
        read(body)


def test_only_a_list_in_the_etls_spelling_that_adds_nothing_downloadable_replaces():
    assert read(source("c", [LETTER, WITHHELD]))["attachments_json"] == BOTH_JSON
    assert may_replace(BOTH_JSON, LETTER_JSON)
    assert not may_replace(json.dumps(json.loads(BOTH_JSON), separators=(",", ":")), LETTER_JSON)
    assert not may_replace(BOTH_JSON, LETTER_JSON.replace(": ", ":"))
    assert not may_replace(json.dumps(json.loads(BOTH_JSON)[1:]), "[]")
    assert not may_replace("[1]", LETTER_JSON)
