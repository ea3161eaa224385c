"""Whatever is stored or shuffled is versioned bytes."""

from typing import TypeVar

import msgspec

from dts_stream.errors import DtsError

VERSION = 2

T = TypeVar("T")


def pack(value: object) -> bytes:
    return bytes([VERSION]) + msgspec.msgpack.encode(value)


def unpack(blob: bytes, kind: type[T], version: int = VERSION) -> T:
    if blob[0] != version:
        raise DtsError(f"the saved state is of version {blob[0]}; upgrade dts-stream to read it")
    return msgspec.msgpack.decode(memoryview(blob)[1:], type=kind)
