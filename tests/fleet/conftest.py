from tests.stream.conftest import running, topics

__all__ = ["running", "topics"]
