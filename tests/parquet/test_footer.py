"""The footer code gives back what it was given, and never makes a bad file of a bad footer."""

import io
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from thrift.Thrift import TType

from fill_assets.parquet import compact, splice
from fill_assets.parquet.compact import NotUnderstood
from fill_assets.parquet.footer import MAGIC, Footer, ending, span
from tests.support.any_type import random_type, random_value

SCALARS = {
    TType.BOOL: st.booleans(),
    TType.BYTE: st.integers(-128, 127),
    TType.I16: st.integers(-(2**15), 2**15 - 1),
    TType.I32: st.integers(-(2**31), 2**31 - 1),
    TType.I64: st.integers(-(2**63), 2**63 - 1),
    TType.DOUBLE: st.floats(allow_nan=False),
    TType.STRING: st.binary(max_size=9),
}


def structs(depth):
    kinds = SCALARS | ({TType.STRUCT: structs(depth - 1)} if depth else {})
    plain = [st.tuples(st.just(kind), values) for kind, values in kinds.items()]
    lists = [st.tuples(st.just(TType.LIST), st.tuples(st.just(k), st.lists(v, max_size=16))) for k, v in kinds.items()]
    return st.dictionaries(st.integers(1, 300), st.one_of(*plain, *lists), max_size=4)


@seed(1)
@settings(max_examples=60, deadline=None, database=None)
@given(structs(2))
def test_any_tree_round_trips(tree):
    assert compact.decode(compact.encode(tree)) == tree


def random_file(random):
    kinds = [random_type(random) for _ in range(3)]
    rows = pa.table({f"c{n}": pa.array([random_value(random, k) for _ in range(7)], k) for n, k in enumerate(kinds)})
    options = {"use_dictionary": random.random() < 0.5, "data_page_version": random.choice(["1.0", "2.0"])}
    pq.write_table(rows, out := io.BytesIO(), row_group_size=3, write_page_index=True, store_schema=False, **options)
    return out.getvalue()


def copy_of(content):
    source, out = io.BytesIO(content), io.BytesIO()
    footer = Footer.read(source)
    writer = splice.Writer(out, footer, footer.columns)
    for group in range(len(footer.groups)):
        writer.add_group([splice.Part(source, footer, group, column) for column in footer.columns])
    writer.close()
    return out.getvalue()


def chunks(content):
    footer = Footer.read(io.BytesIO(content))
    spans = (
        span(footer.chunk(g, leaf)) for g in range(len(footer.groups)) for leaf in range(footer.columns[-1].leaves.stop)
    )
    return [content[each.start : each.stop] for each in spans]


@pytest.mark.parametrize("number", range(10))
def test_a_real_footer_round_trips_byte_for_byte_and_its_copy_reads_the_same(number):
    content = random_file(Random(number))
    assert content.endswith(ending(Footer.read(io.BytesIO(content)).tree))
    before, after = (repr(pq.read_table(pa.BufferReader(file)).to_pylist()) for file in (content, copy_of(content)))
    assert before == after


@pytest.mark.system
def test_a_fuzzed_footer_is_refused_or_its_chunks_are_copied_exactly():
    random, outcomes = Random(0), set()
    for content in [random_file(random) for _ in range(4)]:
        length = int.from_bytes(content[-8:-4], "little")
        for _ in range(150):
            footer = bytearray(content[-8 - length : -8])
            at = random.randrange(length)
            footer[at : at + random.choice([0, 1, 1, 1, 9, length])] = random.randbytes(random.choice([0, 1, 1, 1, 3]))
            fuzzed = content[: -8 - length] + footer + len(footer).to_bytes(4, "little") + MAGIC
            try:
                copy = copy_of(fuzzed)
            except NotUnderstood:
                outcomes.add("refused")
            else:
                outcomes.add("copied")
                assert chunks(copy) == chunks(fuzzed)
    assert outcomes == {"refused", "copied"}


def file_with(footer, length=None, magic=MAGIC):
    return MAGIC + footer + (len(footer) if length is None else length).to_bytes(4, "little") + magic


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"", "does not end"),
        (file_with(b"\x00", magic=b"PARE"), "encrypted"),
        (file_with(b"\x00", length=2**32 - 1), "too long"),
        (file_with(bytes(17 << 20)), "too long"),
        (file_with(b"\x1c" * 100_000), "nested too deeply"),
        (file_with(b"\x19\xfc\xff\xff\xff\xff\x07"), "not Thrift"),
        (file_with(b"\x18\xff\xff\xff\xff\x07"), "not Thrift"),
        (file_with(b"\x16" + b"\xff" * 100_000 + b"\x01\x00"), "not Thrift|out of range"),
        (file_with(b"\x00"), "lacks a field"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_truncated_huge_or_deep_footer_is_not_understood(content, why):
    with pytest.raises(NotUnderstood, match=why):
        Footer.read(io.BytesIO(content))
