"""A copy of the Beam class that opens the JVM's ports to its workers, bound to loopback.

Beam makes a loopback address for each server and gives that to the workers, but binds only its
port, on every interface. The servers ask for no password, and no setting changes this. The copy
calls `forAddress(address)` in place of `forPort(address.getPort())`.
"""

import struct
import zipfile
from pathlib import Path

from dts_stream.errors import DtsError

CLASS = "org/apache/beam/sdk/fn/server/ServerFactory$InetSocketAddressServerFactory.class"
_BUILDER = "org/apache/beam/vendor/grpc/v1p69p0/io/grpc/netty/NettyServerBuilder"

# From the JVM specification: the constants' tags (4.4) and sizes, and three opcodes (6.5).
_TEXT, _LONG, _DOUBLE, _CLASS, _METHOD, _SIGNATURE = 1, 5, 6, 7, 10, 12
_SIZES = {_LONG: 9, _DOUBLE: 9, _CLASS: 3, 8: 3, 15: 4, 16: 3}  # the others take 5 bytes
_NOP, _INVOKE_VIRTUAL, _INVOKE_STATIC = b"\x00", b"\xb6", b"\xb8"


def patched_class(jars: Path) -> bytes:
    with zipfile.ZipFile(next(jars.glob("beam-sdks-java-core-*.jar"))) as jar:
        file = _ClassFile(jar.read(CLASS))
    get_port = file.method("java/net/InetSocketAddress", "getPort", "()I")
    for_port = file.method(_BUILDER, "forPort", f"(I)L{_BUILDER};")
    for_address = file.method(_BUILDER, "forAddress", f"(Ljava/net/SocketAddress;)L{_BUILDER};")
    call = _INVOKE_VIRTUAL + get_port + _INVOKE_STATIC + for_port
    if file.body.count(call) != 1:
        raise DtsError(f"the Beam jars in {jars} are not those expected; delete that folder")
    file.body = file.body.replace(call, 3 * _NOP + _INVOKE_STATIC + for_address)
    return bytes(file)


class _ClassFile:
    """A header, a pool of constants to which more can be added, and the rest."""

    def __init__(self, data: bytes) -> None:
        self._header, count = struct.unpack_from(">8sH", data)
        self._pool, at = [b""], 10
        while len(self._pool) < count:
            tag, length = struct.unpack_from(">BH", data, at)
            size = 3 + length if tag == _TEXT else _SIZES.get(tag, 5)
            self._pool += [data[at : at + size], *[b""] * (tag in (_LONG, _DOUBLE))]
            at += size
        self.body = data[at:]

    def __bytes__(self) -> bytes:
        return b"".join([self._header, len(self._pool).to_bytes(2), *self._pool, self.body])

    def method(self, owner: str, name: str, descriptor: str) -> bytes:
        """The operand with which code calls this method."""
        signature = self._constant(_SIGNATURE, self._text(name) + self._text(descriptor))
        return self._constant(_METHOD, self._constant(_CLASS, self._text(owner)) + signature)

    def _text(self, text: str) -> bytes:
        return self._constant(_TEXT, len(text).to_bytes(2) + text.encode())

    def _constant(self, tag: int, content: bytes) -> bytes:
        if (entry := bytes([tag]) + content) not in self._pool:
            self._pool.append(entry)
        return self._pool.index(entry).to_bytes(2)
