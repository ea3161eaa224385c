import pytest

from dts_stream.monitoring import export, metrics


@pytest.fixture(autouse=True)
def _own_metrics():
    export.stop()
    metrics.reset()
    yield
    export.stop()
