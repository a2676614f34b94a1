"""Invented comments that look like production's. Every value is a function of the comment's number and the seed."""

import functools
import json

import numpy as np
import numpy.typing as npt
import polars as pl
import pyarrow as pa

from fill_assets.comments.record.copy import PART_SCHEMA
from fill_assets.examples.comments.sandbox import ADDED_LATER, SCHEMA

Numbers = npt.NDArray[np.int64]

PILOT_DOCKET = "EPA-2022-0114"
BODY_CHARACTERS = 535
_LETTER = (
    '{"title": "Attachment", "formats": [{"url": "https://downloads.regulations.gov/%s/attachment_1.pdf", '
    '"format": "pdf", "size": %s}]}'
)
_WITHHELD = json.dumps({"title": "Study", "formats": None, "restrictReasonType": "Copyrighted"})


def _draw(numbers: Numbers, seed: int, salt: int, below: int) -> pl.Series:
    mixed = (numbers.astype(np.uint64) + np.uint64(seed * 1009 + salt << 40)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return pl.Series(((mixed >> np.uint64(16)) % np.uint64(below)).astype(np.int64))


def _text(template: str, *values: pl.Expr) -> pl.Expr:
    pieces = template.split("%s")
    return pl.concat_str(
        [part for pair in zip(map(pl.lit, pieces), values, strict=False) for part in pair] + [pl.lit(pieces[-1])]
    )


def identities(numbers: Numbers, seed: int) -> pl.DataFrame:
    """One agency has half of all comments, and the pilot's docket one in a thousand."""
    frame = pl.DataFrame({"n": numbers, "a": _draw(numbers, seed, 1, 400), "d": _draw(numbers, seed, 2, 500)})
    agency = pl.when(pl.col("a") < 200).then(pl.lit("EPA")).otherwise(_text("AG%s", pl.col("a") ** 2 // 1300))
    docket = _text("%s-%s-%s", agency, 2008 + pl.col("d") % 20, pl.col("d").cast(pl.String).str.zfill(4))
    frame = frame.with_columns(agency_code=agency, docket_id=docket)
    frame = frame.with_columns(comment_id=_text("%s-%s", pl.col("docket_id"), pl.col("n")))
    return frame.with_columns(
        key=_text(
            "raw-data/%s/%s/text-%s/comments/%s.json",
            *map(pl.col, ("agency_code", "docket_id", "docket_id", "comment_id")),
        )
    )


def _stated(numbers: Numbers, seed: int) -> pl.DataFrame:
    """The mapped columns as the archive states them."""
    draws = {
        name: _draw(numbers, seed, salt, below)
        for salt, (name, below) in enumerate({"p": 100, "q": 1000, "r": 20_000, "s": 86_400}.items(), 3)
    }
    d, p, q, r, docket = map(pl.col, ("d", "p", "q", "r", "docket_id"))
    day = (pl.date(2008 + d % 20, 1, 1) + pl.duration(days=q % 60)).cast(pl.String)
    clock = [
        (pl.col("s") // unit % size).cast(pl.String).str.zfill(2) for unit, size in ((3600, 24), (60, 60), (1, 60))
    ]
    document, on = _text("%s-0001", docket), _text("0900006480%s", 100_000 + pl.col("a") // 200 * 500 + d)
    letter = _text(_LETTER, pl.col("comment_id"), 10_000 + r * 37)
    return (
        identities(numbers, seed)
        .with_columns(**draws)
        .with_columns(
            modify_date=_text("%sT%s:%s:%sZ", day, *clock),
            comment_on_document_id=document,
            comment_on_object_id=on,
            original_document_id=pl.lit(None, pl.String),
            comment_reference_values_json=_text(
                '{"commentOnDocumentId": "%s", "commentOn": "%s", "originalDocumentId": null}', document, on
            ),
            first_name=pl.when(p < 55).then(_text("Given%s", q)),
            last_name=pl.when(p < 55).then(_text("Family%s", r)),
            organization=pl.when(p > 90).then(_text("Organization %s", r)),
            category=pl.when(p % 4 == 0).then(pl.lit("Individual")),
            subtype=pl.lit("Public Comment"),
            duplicate_comments=(q % 7 // 6).cast(pl.Int32),
            title=_text("Comment on %s", document),
            document_type=pl.lit("Public Submission"),
            posted_date=_text("%sT05:00:00Z", day),
            receive_date=_text("%sT04:00:00Z", day),
            attachments_json=pl.when(q < 2)
            .then(_text(f"[%s, {_WITHHELD}]", letter))
            .when(q < 120)
            .then(_text("[%s]", letter)),
            held_attachments=pl.when(q < 120).then(_text("[%s]", letter)),
        )
    )


def part(keys: pa.ChunkedArray, seed: int) -> pa.Table:
    """What `read` would store for these keys. A `(1)` copy is of a later version; a `(2)` copy is in conflict."""
    found = pl.Series(keys).str.extract_groups(r"-(\d+)(?:\((\d)\))?\.json$").struct.unnest()
    numbers, copy = found["1"].cast(pl.Int64).to_numpy(), found["2"]
    digest = _text("%s%s", *(pl.lit(_draw(numbers, seed, salt, 2**48)) for salt in (10, 11)))
    frame = _stated(numbers, seed).with_columns(
        key=pl.Series(keys),
        etag=digest,
        size=2000 + pl.col("q"),
        modify_date=pl.when(copy == "1").then(pl.lit("2030-01-01T00:00:00Z")).otherwise("modify_date"),
        subtype=pl.when(copy == "2").then(pl.lit("Mass Mail Campaign")).otherwise("subtype"),
        comment_sha256=_text("%s%s", digest, digest),
        comment_length=pl.col("q"),
        attributes_json=_text(
            '{"country":"United States","displayProperties":[{"label":"Page Count","name":"pageCount"}],'
            '"objectId":"09%s","openForComment":false,"pageCount":%s,"trackingNbr":"t%s","withdrawn":false}',
            pl.col("n"),
            1 + pl.col("p") % 9,
            pl.col("n") * 7,
        ),
        attachments_stated_json=pl.when(pl.col("q") < 120).then(pl.lit('[{"type":"attachments","attributes":{}}]')),
    )
    return frame.select(PART_SCHEMA.names).to_arrow().cast(PART_SCHEMA)


def manifest_keys(numbers: Numbers, seed: int) -> pl.Series:
    keys = identities(numbers, seed)["key"]
    refetched = [
        keys.filter(numbers % every == 7).str.replace(".json", f"({copy}).json", literal=True)
        for copy, every in ((1, 130), (2, 31_001))
    ]
    return pl.concat([keys, *refetched])


def table_rows(numbers: Numbers, seed: int, body_characters: int) -> pa.Table:
    """Two thirds of the rows lack the later columns, and hold their attachments in the older shape."""
    old = pl.lit(_draw(numbers, seed, 9, 1000)) < 655
    frame = _stated(numbers, seed).with_columns(
        *(pl.when(~old).then(name).alias(name) for name in ADDED_LATER),
        attachments_json=pl.when(old).then("held_attachments").otherwise("attachments_json"),
        text_extraction_status=pl.when(pl.col("q") < 20).then(pl.lit("ok")),
        text_content=pl.when(pl.col("q") < 20).then(_text("Text extracted from %s", pl.col("comment_id"))),
        pdf_extraction_results_json=pl.lit(None, pl.String),
    )
    bodies = _bodies(np.random.default_rng([seed, int(numbers[0])]), len(numbers), body_characters)
    return frame.to_arrow().append_column("comment", bodies).select(SCHEMA.names).cast(SCHEMA)


def _bodies(rng: np.random.Generator, count: int, mean: int) -> pa.Array:
    """Consecutive stretches of a text far longer than a Parquet page, so no body repeats another within one."""
    corpus = _corpus()
    offsets = np.cumsum(np.append(0, rng.exponential(mean, count).astype(np.int64)))
    offsets = (offsets + rng.integers(corpus.size - offsets[-1])).astype(np.int32)
    return pa.StringArray.from_buffers(count, pa.py_buffer(offsets), corpus)


@functools.cache
def _corpus() -> pa.Buffer:
    rng = np.random.default_rng(0)
    letters = np.array(list("eeeetttaaooiinnsshhrrdlcumwfgypbvk"))
    words = pa.array(["".join(rng.choice(letters, rng.integers(2, 10))) + " " for _ in range(20_000)])
    weights = 1 / np.arange(3, len(words) + 3)
    return words.take(rng.choice(len(words), 16_000_000, p=weights / weights.sum())).buffers()[2]
