"""The whole fill against a few-line model of its rules, over random tables, copies and batch sizes."""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from fill_assets.engine.build import sink
from fill_assets.engine.prepare import gather, matcher
from tests.support.comments import BOTH_JSON, LETTER, LETTER_JSON, WITHHELD, in_order, key, row, source
from tests.support.world import World

LISTS = {None: [], LETTER_JSON: [LETTER], BOTH_JSON: [LETTER, WITHHELD]}
cells = {
    "comment_id": st.sampled_from("abcd"),
    "modify_date": st.sampled_from(["1", "1", "1", None, None, ""]),
    "subtype": st.sampled_from([None, "", "x"]),
    "duplicate_comments": st.sampled_from([None, 0, 1]),
}
copies = st.fixed_dictionaries({**cells, "attachments_json": st.sampled_from([*LISTS, BOTH_JSON])})
rows = st.fixed_dictionaries({**cells, "attachments_json": st.sampled_from([*LISTS, LETTER_JSON.replace(" ", "")])})


def model(held, read):
    same_version = [c for c in read if (c["comment_id"], c["modify_date"]) == (held["comment_id"], held["modify_date"])]
    result = held | {"comment_reference_values_json": "{}" if same_version else None}
    for column in ("subtype", "duplicate_comments", "attachments_json"):
        stated = {copy[column] for copy in same_version}
        if len(stated) == 1 and (held[column] is None or (held[column], *stated) == (LETTER_JSON, BOTH_JSON)):
            result[column] = stated.pop()
    return result


@seed(20261225)
@settings(max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    files=st.lists(st.lists(rows, min_size=1, max_size=9), min_size=1, max_size=3),
    read=st.lists(copies, min_size=1, max_size=8),
    budget=st.sampled_from([1, 20_000, None]),
    bucket_rows=st.sampled_from([2, 5, 1000]),
    times=st.sampled_from([1, 5]),
)
@pytest.mark.system
def test_the_fill_equals_the_model(files, read, budget, bucket_rows, times):
    read = read[:2] * times + read[2:]
    files = [[row(**held) for held in file] for file in files]
    objects = {
        key(number, "AB"[number % 2]): source(
            c["comment_id"],
            LISTS[c["attachments_json"]],
            modifyDate=c["modify_date"],
            subtype=c["subtype"],
            duplicateComments=c["duplicate_comments"],
        )
        for number, c in enumerate(read)
    }
    with (
        tempfile.TemporaryDirectory() as root,
        patch.object(matcher, "BUCKET_ROWS", bucket_rows),
        patch.object(gather, "BUCKET_ROWS", bucket_rows),
        patch.object(sink, "MOST_FILE_ROWS", bucket_rows),
    ):
        world = World(Path(root)).create(*files).publish(objects).read()
        receipt = world.prepare()
        world.write(batch_bytes=budget)

        before = [held for file in files for held in file]
        assert world.rows() == in_order(model(held, read) for held in before), json.dumps(read)
        assert receipt.rows_to_fill == sum(model(held, read) != held for held in before)
        assert receipt.unread == sum(all(c["comment_id"] != held["comment_id"] for c in read) for held in before)
