"""Octavo: a paged KV-cache inference server."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .configs.errors import OctavoError
    from .server.llm import LLM
    from .server.params import SamplingParams

__version__ = "0.1.0"
__all__ = ["LLM", "OctavoError", "SamplingParams"]
_HOMES = {"LLM": "server.llm", "OctavoError": "configs.errors", "SamplingParams": "server.params"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line and the engine's process do not pay for these."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
