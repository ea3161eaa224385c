import pytest

from tests.stream.checks import Fleet
from tests.stream.conftest import live_model, quick_model, running, topics, until_end

__all__ = ["live_model", "quick_model", "running", "topics", "until_end"]


@pytest.fixture(scope="session")
def fleet(tmp_path_factory, model_dir):
    return Fleet(tmp_path_factory.mktemp("fleet"), model_dir)


@pytest.fixture(autouse=True)
def no_prism_download(monkeypatch):
    """Beam's default runner downloads Prism for any pipeline that it thinks Prism can run."""
    from apache_beam.runners.portability.prism_runner import PrismJobServer

    def refuse(*_):
        pytest.fail("Beam tried to download Prism")

    monkeypatch.setattr(PrismJobServer, "_construct_download_url", refuse)
