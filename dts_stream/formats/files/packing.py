"""Compressed files, unpacked in memory up to a limit."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import pyarrow as pa

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import quoted

# A small file may unpack to any size, and reading text takes several times its own.
MAX_UNPACKED_BYTES = 2**30
_PIECE_BYTES = 2**24
_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
    ".lz4": partial(pa.input_stream, compression="lz4"),
}
PACKED = (*_OPENERS, ".zip")


def unpack(path: Path) -> tuple[PurePath, bytes]:
    """The name and the content of the one file inside."""
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                member = _only_member(archive)
                check_size(member.file_size)
                return PurePath(member.filename), _read(archive.open(member))
        return PurePath(path.stem), _read(_OPENERS[path.suffix.lower()](path))
    except FileNotFoundError:
        raise
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as why:
        raise DtsError(f"it cannot be unpacked as {path.suffix}: {why}") from None


def check_size(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise DtsError(
            f"it unpacks to more than {MAX_UNPACKED_BYTES >> 20:,} MiB, which is the limit; "
            "split it, or give the table as plain CSV or Parquet"
        )


def _only_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    # macOS adds hidden files of its own.
    members = [m for m in archive.infolist() if not m.is_dir()]
    members = [m for m in members if not PurePath(m.filename).name.startswith(".")]
    if len(members) != 1:
        names = quoted([member.filename for member in members])
        raise DtsError(f"it must hold one file, but holds {names or 'none'}; unpack it")
    return members[0]


def _read(stream: Any) -> bytes:
    pieces, size = [], 0
    with stream:
        while piece := stream.read(_PIECE_BYTES):
            check_size(size := size + len(piece))
            pieces.append(piece)
    return b"".join(pieces)
