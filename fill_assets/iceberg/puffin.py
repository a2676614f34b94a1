"""Deletion vectors, and the Puffin file that holds one. No I/O."""

import json
import zlib

from pyroaring import BitMap, BitMap64

_FILE_MAGIC = b"PFA1"
_VECTOR_MAGIC = bytes.fromhex("D1D33964")
_ROW_POSITION_FIELD_ID = 2147483645
_INHERITED = -1


def encode_file(data_file: str, positions: BitMap) -> tuple[bytes, range]:
    """A Puffin file with one deletion vector, and the bytes of it that the vector takes."""
    bitmap = BitMap64(positions)
    bitmap.run_optimize()
    vector = _VECTOR_MAGIC + bitmap.serialize()
    blob = len(vector).to_bytes(4, "big") + vector + zlib.crc32(vector).to_bytes(4, "big")
    span = range(len(_FILE_MAGIC), len(_FILE_MAGIC) + len(blob))
    described = {
        "type": "deletion-vector-v1",
        "fields": [_ROW_POSITION_FIELD_ID],
        "snapshot-id": _INHERITED,
        "sequence-number": _INHERITED,
        "offset": span.start,
        "length": len(span),
        "properties": {"referenced-data-file": data_file, "cardinality": str(len(positions))},
    }
    payload = json.dumps({"blobs": [described], "properties": {"created-by": "fill-comment-fields"}}).encode()
    no_flags = bytes(4)
    footer = _FILE_MAGIC + payload + len(payload).to_bytes(4, "little") + no_flags + _FILE_MAGIC
    return _FILE_MAGIC + blob + footer, span


def decode_vector(blob: bytes) -> BitMap:
    length, vector, checksum = int.from_bytes(blob[:4], "big"), blob[4:-4], int.from_bytes(blob[-4:], "big")
    if length != len(vector) or not vector.startswith(_VECTOR_MAGIC):
        raise ValueError("there is no deletion vector where the manifest says")
    if checksum != zlib.crc32(vector):
        raise ValueError("a deletion vector does not match its checksum")
    positions = BitMap64.deserialize(vector.removeprefix(_VECTOR_MAGIC))
    if positions and positions.max() >= 2**32:
        raise ValueError(f"a deletion vector deletes position {positions.max():,}")
    return BitMap(positions)
