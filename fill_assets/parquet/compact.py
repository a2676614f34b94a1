"""Thrift's compact protocol, to and from a tree that keeps every field by its number, known to us or not. No I/O."""

import struct
from typing import Any

from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TException, TType
from thrift.transport.TTransport import TMemoryBuffer

Struct = dict[int, tuple[int, Any]]
"""By field number: the Thrift type and the value. A list's value is the type of its elements, and the elements."""

_DEEPEST = 32
_SCALARS = {
    TType.BOOL: "Bool",
    TType.BYTE: "Byte",
    TType.I16: "I16",
    TType.I32: "I32",
    TType.I64: "I64",
    TType.DOUBLE: "Double",
    TType.STRING: "Binary",
}
_BITS = {TType.I16: 16, TType.I32: 32, TType.I64: 64}


class NotUnderstood(Exception):
    """The message says what about a file keeps its chunks from being copied."""


def decode(content: bytes) -> Struct:
    protocol = TCompactProtocol(TMemoryBuffer(content), len(content), len(content))
    scalars = {kind: getattr(protocol, f"read{name}") for kind, name in _SCALARS.items()}

    def value(kind: int, depth: int) -> Any:
        if read := scalars.get(kind):
            found = read()
            if kind in _BITS and (found if found >= 0 else ~found).bit_length() >= _BITS[kind]:
                raise NotUnderstood("its footer has a number out of range")
            return found
        if depth > _DEEPEST or kind not in (TType.LIST, TType.STRUCT):
            raise NotUnderstood("its footer is nested too deeply, or has a type that Parquet does not use")
        if kind == TType.LIST:
            of, size = protocol.readListBegin()
            members = [value(of, depth + 1) for _ in range(size)]
            protocol.readListEnd()
            return of, members
        fields: Struct = {}
        protocol.readStructBegin()
        while (header := protocol.readFieldBegin())[1] != TType.STOP:
            if not 0 < header[2] < 1 << 15:
                raise NotUnderstood("its footer has a field number out of range")
            fields[header[2]] = header[1], value(header[1], depth + 1)
            protocol.readFieldEnd()
        protocol.readStructEnd()
        return fields

    try:
        tree: Struct = value(TType.STRUCT, 0)
    except (TException, EOFError, KeyError, struct.error):
        raise NotUnderstood("its footer is not Thrift") from None
    return tree


def encode(tree: Struct) -> bytes:
    out = TMemoryBuffer()
    protocol = TCompactProtocol(out)
    scalars = {kind: getattr(protocol, f"write{name}") for kind, name in _SCALARS.items()}

    def value(kind: int, content: Any) -> None:
        if write := scalars.get(kind):
            write(content)
        elif kind == TType.LIST:
            protocol.writeListBegin(content[0], len(content[1]))
            for member in content[1]:
                value(content[0], member)
            protocol.writeListEnd()
        else:
            protocol.writeStructBegin("")
            for number, (of, member) in sorted(content.items()):
                protocol.writeFieldBegin("", of, number)
                value(of, member)
                protocol.writeFieldEnd()
            protocol.writeFieldStop()
            protocol.writeStructEnd()

    value(TType.STRUCT, tree)
    return bytes(out.getvalue())
