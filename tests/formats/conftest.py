from contextlib import closing

import pytest

from tests.formats.registry import LocalRegistry
from tests.stream.conftest import running, topics, until_end

__all__ = ["running", "topics", "until_end"]


@pytest.fixture
def registry():
    with closing(LocalRegistry()) as local:
        yield local
