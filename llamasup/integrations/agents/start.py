"""Replacing this process with an agent, which so gets the terminal, the signals and the status."""

import os
import shutil
import signal
from collections.abc import Sequence
from typing import NoReturn
from urllib.parse import urlsplit

from llamasup.errors import InputError
from llamasup.integrations.agents.settings import Agent, Settings
from llamasup.integrations.agents.target import Target
from llamasup.system.machine import is_loopback


def find_program(agent: Agent) -> str:
    if (program := shutil.which(agent.name)) is None:
        raise InputError(f"{agent.name} is not on PATH. Install it with `{agent.install}`.")
    return program


def exec_agent(
    program: str, arguments: Sequence[str], settings: Settings, target: Target
) -> NoReturn:
    environment = {**os.environ, **settings.variables, **_proxy_exceptions(target.url)}
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execve(program, [program, *settings.arguments, *arguments], environment)
    except OSError as error:
        raise InputError(f"{program} cannot be run: {error.strerror}. Install it again.") from None


def _proxy_exceptions(url: str) -> dict[str, str]:
    """HTTP_PROXY is for other machines, but agents would send this one's requests there too."""
    host = urlsplit(url).hostname or ""
    known = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if not is_loopback(host) or known == "*":
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), f"{known},{host}" if known else host)
