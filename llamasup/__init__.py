"""A supervisor for llama.cpp's llama-server. `__all__` is the whole public interface."""

import importlib
from typing import TYPE_CHECKING

from llamasup.errors import BuildError, DownloadError, InputError, LlamasupError, ServerError

if TYPE_CHECKING:
    from llamasup.options.generated import (
        CacheType,
        DraftSampling,
        FlashAttn,
        LazyMode,
        LoadMode,
        LogColors,
        Numa,
        Pooling,
        Reasoning,
        ReasoningFormat,
        RopeScaling,
        Sampler,
        SpecType,
        SplitMode,
        Tool,
    )
    from llamasup.options.model import Options
    from llamasup.options.readers import LogitBias, ScaledFile
    from llamasup.server import Server, serve

__all__ = [
    "BuildError",
    "CacheType",
    "DownloadError",
    "DraftSampling",
    "FlashAttn",
    "InputError",
    "LazyMode",
    "LlamasupError",
    "LoadMode",
    "LogColors",
    "LogitBias",
    "Numa",
    "Options",
    "Pooling",
    "Reasoning",
    "ReasoningFormat",
    "RopeScaling",
    "Sampler",
    "ScaledFile",
    "Server",
    "ServerError",
    "SpecType",
    "SplitMode",
    "Tool",
    "serve",
]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        # Imported on first use, so that `llamasup --help` does not wait for pydantic.
        if name in __all__:
            for part in ("options.readers", "options.generated", "options.model", "server"):
                module = importlib.import_module(f"llamasup.{part}")
                if hasattr(module, name):
                    return getattr(module, name)
        raise AttributeError(f"module 'llamasup' has no attribute {name!r}")
