"""Beam transforms, and launchers for the runners."""

import logging

# Beam warns, on the root logger, about optional parts of itself that nothing here uses.
_NOISE = ("apitools not found", "Resource module is not available")
logging.root.addFilter(lambda record: not str(record.msg).startswith(_NOISE))
