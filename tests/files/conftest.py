import pytest

from dts_stream.config import load_config
from dts_stream.formats.files.dataset import read_file
from dts_stream.formats.files.options import ReadOptions


@pytest.fixture
def read(tmp_path):
    """Read text or bytes as a file."""

    def read(content, name="export.csv", info=None, settings=None, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_file(
            path, ReadOptions(**options), info, load_config(input=settings or {}).input
        )

    return read
