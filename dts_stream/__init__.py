"""Fill gaps in sensor streams with Diffusion-TS."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dts_stream.api import Model, load, train
    from dts_stream.beam.fill_gaps import FillGaps
    from dts_stream.config import Config, load_config
    from dts_stream.errors import DtsError
    from dts_stream.plotting import plot

__all__ = ["Config", "DtsError", "FillGaps", "Model", "load", "load_config", "plot", "train"]

# pandas, torch and Beam take seconds to import, so each name loads on first use.
_HOMES = {
    "Config": "config",
    "DtsError": "errors",
    "FillGaps": "beam.fill_gaps",
    "Model": "api",
    "load": "api",
    "load_config": "config",
    "plot": "plotting",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
