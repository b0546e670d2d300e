"""What a llama-server inherits: everything but the inputs that would change its options."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")

# Option variables, the router's private ones, and Vertex AI's, which move the port.
_OPTION_PREFIXES = ("LLAMA_ARG_", "LLAMA_LOG_", "LLAMA_SERVER_", "AIP_")
_OPTION_VARIABLES = ("LLAMA_OFFLINE", "LLAMA_CHAT_TEMPLATE_KWARGS", "MTMD_BACKEND_DEVICE")
# Secrets that we act on ourselves, so they are withheld but not ignored.
_OURS = ("LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE", "HF_TOKEN")
# What systemd tells the main process of a service, and no other.
_SYSTEMD = (
    *("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "CREDENTIALS_DIRECTORY"),
    *("LISTEN_FDS", "LISTEN_PID", "LISTEN_FDNAMES"),
)


def ignored_variables(listed: Iterable[str] = ()) -> list[str]:
    """The set variables that the server would read; `listed` adds those of its own help."""
    exact = frozenset(listed)
    return sorted(name for name in os.environ if sets_an_option(name, exact) and name not in _OURS)


def sets_an_option(name: str, listed: Collection[str] = ()) -> bool:
    return name.startswith(_OPTION_PREFIXES) or name in (*_OPTION_VARIABLES, *_OURS, *listed)


def user_config() -> Path | None:
    """The user's implicit config file, if there is one."""
    folder = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    path = Path(folder, "llama.cpp", "config.ini")
    return path if os.access(path, os.F_OK) else None


def server_environment(listed: Iterable[str] = ()) -> dict[str, str]:
    withheld = {*ignored_variables(listed), *_OURS, *_SYSTEMD}
    environment = {name: value for name, value in os.environ.items() if name not in withheld}
    if user_config():
        # Only then, because the server's own children (tools, MCP servers) need the real one.
        environment["XDG_CONFIG_HOME"] = os.devnull
    # An abort would otherwise attach gdb, and clients would wait for it.
    environment["GGML_NO_BACKTRACE"] = "1"
    return environment
