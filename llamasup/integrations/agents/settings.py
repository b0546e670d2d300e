"""How each agent is told of a model, for one start and over the user's own settings.

The key goes in a variable, since anyone on the machine can read a command line.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import tomlkit

from llamasup.integrations.agents.target import Target
from llamasup.system.folders import cache_folder

KEY_VARIABLE = "LLAMA_API_KEY"
PROVIDER = "llamasup"
TIMEOUT_SECONDS = 3600  # A request may wait for a slot, for a load and for a long prompt.


@dataclass(frozen=True)
class Settings:
    arguments: list[str]
    variables: dict[str, str] = field(repr=False)


@dataclass(frozen=True)
class Agent:
    name: str  # also that of its program
    install: str
    settings: Callable[[Target], Settings]
    least_context: int  # Its own instructions and tools take much of this.
    calls_tools: bool = True
    sends_several_system_messages: bool = False


def _claude(target: Target) -> Settings:
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU"))
    roles = ("ANTHROPIC_MODEL", "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL")
    clouds = (f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY"))
    variables = {
        # Otherwise an address or a key in the user's settings.json would win over these.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key,
        **dict.fromkeys(("ANTHROPIC_API_KEY", *clouds), ""),
        **dict.fromkeys((*tiers, *roles), target.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.answer_tokens),
        # Otherwise it would rewrite "opus" as "opus[1m]" in the user's settings.json.
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",
        "API_TIMEOUT_MS": str(TIMEOUT_SECONDS * 1000),
        # That header changes the prompt's first line, which defeats the prompt cache.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        # These are features of Anthropic's servers, such as tools that are loaded on demand.
        "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS": "1",
        # Many templates refuse a system message in the middle of a conversation.
        "CLAUDE_CODE_MODEL_CAPABILITIES": "-mid_conv_system",
    }
    return Settings([], variables)


def _codex(target: Target) -> Settings:
    provider = {
        "name": PROVIDER,
        "base_url": f"{target.url}/v1",
        "env_key": KEY_VARIABLE,
        "wire_api": "responses",
        "stream_idle_timeout_ms": TIMEOUT_SECONDS * 1000,
    }
    config = {
        "model": target.model,
        "model_provider": PROVIDER,
        **{f"model_providers.{PROVIDER}.{key}": value for key, value in provider.items()},
        "model_context_window": target.context,
        "web_search": "disabled",  # OpenAI's servers run that tool.
    }
    arguments = [
        f"--config={key}={tomlkit.item(value).as_string()}" for key, value in config.items()
    ]
    return Settings(arguments, {KEY_VARIABLE: target.key})


def _opencode(target: Target) -> Settings:
    model = {
        "limit": {"context": target.context, "output": target.answer_tokens},
        "modalities": {"input": ["text", *["image"] * target.takes_images], "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.url}/v1"},
        "env": [KEY_VARIABLE],
        "models": {target.model: model},
    }
    config = {
        "provider": {PROVIDER: provider},
        **dict.fromkeys(("model", "small_model"), f"{PROVIDER}/{target.model}"),
    }
    return Settings([], {"OPENCODE_CONFIG_CONTENT": json.dumps(config), KEY_VARIABLE: target.key})


def _aider(target: Target) -> Settings:
    # Not "openai": aider lets a .env file overwrite OPENAI_API_KEY, and many projects have one.
    model = f"llamafile/{target.model}"
    facts = {
        "litellm_provider": "llamafile",
        "mode": "chat",
        "max_input_tokens": target.context,
        "max_output_tokens": target.answer_tokens,
        "supports_vision": target.takes_images,
    }
    arguments = [
        *(f"--{role}={model}" for role in ("model", "weak-model", "editor-model")),
        f"--model-metadata-file={_cached_file(json.dumps({model: facts}))}",
        f"--timeout={TIMEOUT_SECONDS}",
    ]
    variables = {"LLAMAFILE_API_BASE": f"{target.url}/v1", "LLAMAFILE_API_KEY": target.key}
    return Settings(arguments, variables)


def _cached_file(text: str) -> str:
    """Name the file after its text, so that agents which run side by side cannot disagree."""
    path = cache_folder() / "agents" / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}.json"
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return str(path)


_ALL = (
    Agent("claude", "npm install -g @anthropic-ai/claude-code", _claude, 65536),
    Agent(
        "codex", "npm install -g @openai/codex", _codex, 32768, sends_several_system_messages=True
    ),
    Agent("opencode", "npm install -g opencode-ai", _opencode, 32768),
    Agent("aider", "pipx install aider-chat", _aider, 16384, calls_tools=False),
)
AGENTS = {agent.name: agent for agent in _ALL}
