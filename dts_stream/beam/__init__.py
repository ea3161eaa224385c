"""Beam transforms, and launchers for the runners."""

import logging

# As it is imported, Beam warns on the root logger about optional parts that nothing here uses. And
# by logging there, it gives a root logger that has no handler one of its own choice.
_NOISE = ("apitools not found", "Resource module is not available")


def _is_news(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_NOISE)


_placeholder = logging.NullHandler()
logging.root.addFilter(_is_news)
logging.root.addHandler(_placeholder)
try:
    import apache_beam  # noqa: F401
finally:
    logging.root.removeHandler(_placeholder)
    logging.root.removeFilter(_is_news)
