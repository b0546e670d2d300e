"""Coding agents from their makers' packages, kept in the user's cache."""

import os
import shutil
import subprocess

from llamasup.system.folders import cache_folder, exclusive
from llamasup.system.tools import helper_environment
from other_servers import conda_program

_FROM_NPM = {
    "claude": "@anthropic-ai/claude-code@2.1.358",
    "codex": "@openai/codex@0.177.3",
    "opencode": "opencode-ai@1.19.5",
}
_AIDER = "aider-chat==0.86.2"
_FOLDER = cache_folder() / "test-agents"

NO_CALLS_HOME = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "AIDER_ANALYTICS": "false",
    "AIDER_CHECK_UPDATE": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


def path_with(agent):
    """Return a PATH that has this agent, installed the first time."""
    if agent == "aider":
        return f"{helper_environment('aider', [[_AIDER]], print)}:{os.environ['PATH']}"
    package = _FROM_NPM[agent]
    prefix = _FOLDER / package.rpartition("/")[2]
    npm = conda_program("nodejs-22", "nodejs=22", "npm")
    path = f"{prefix}/node_modules/.bin:{npm.parent}:{os.environ['PATH']}"
    with exclusive(prefix, f"installing {package}", print):
        if not (prefix / "complete").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            install = [npm, "install", "--no-audit", "--no-fund", "--prefix", prefix, package]
            subprocess.run(install, env=os.environ | {"PATH": path}, check=True)
            (prefix / "complete").touch()
    return path
