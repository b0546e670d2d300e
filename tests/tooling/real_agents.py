"""Coding agents from their makers' packages, kept in the user's cache."""

import os

from llamasup.system.tools import helper_environment
from node_packages import node_environment, node_prefix

_FROM_NPM = {
    "claude": "@anthropic-ai/claude-code@2.1.358",
    "codex": "@openai/codex@0.177.3",
    "opencode": "opencode-ai@1.19.5",
}
_AIDER = "aider-chat==0.86.2"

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
    return node_environment(node_prefix(agent, _FROM_NPM[agent]))["PATH"]
