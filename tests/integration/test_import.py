"""`llamasup import`."""

import json
import tomllib

import pytest

from running import llamasup

LLAMA_SWAP = """\
healthCheckTimeout: 500
sendLoadingState: true
apiKeys: ["${env.TEAM_KEY}"]
macros:
  context: 4096
  server: >
    llama-server --port ${PORT}
    --ctx-size ${context}
shared: &shared
  ttl: 60
models:
  3.10:
    <<: *shared
    macros: {context: 512}
    cmd: |
      # a comment
      ${server} -m "tiny.gguf" \\
      -fa --no-mmap --no-such --chat-template-kwargs '{"a": "${MODEL_ID}"}'
    aliases: [gpt-4o-mini]
    env: ["CUDA_VISIBLE_DEVICES=0,1", "LLAMA_ARG_THREADS=3"]
    filters: {stripParams: top_p}
  kept:
    cmd: ${server} --model tiny.gguf
  boxed:
    cmd: docker run image
groups:
  always: {persistent: true, swap: false, members: [kept]}
hooks:
  on_startup:
    preload: [gpt-4o-mini]
"""
PRESETS = """\
version = 1
[*]
c = 512 ; for all
no-warmup = true
[chat]
model = tiny.gguf
LLAMA_ARG_THREADS = 3
jinja = off
load-on-startup = true
stop-timeout = 30
no-such = 1
[nothing]
temp = 1
"""


@pytest.fixture
def imported(config, tmp_path):
    def run(name, text):
        (tmp_path / name).write_bytes(("\ufeff" + text).replace("\n", "\r\n").encode())
        result = llamasup("import", name, cwd=tmp_path, TEAM_KEY="secret")
        assert result.returncode == 0, result.stderr
        assert llamasup("check", tmp_path / "llamasup.toml").returncode == 0
        return tomllib.loads((tmp_path / "llamasup.toml").read_text()), result.stderr.splitlines()

    return run


def assert_lists(lines, *subjects):
    assert len(lines) == len(subjects), lines
    assert all(subject in line for line, subject in zip(lines, subjects, strict=True)), lines


def test_llama_swap(imported, tmp_path):
    config, left_out = imported("config.yaml", LLAMA_SWAP)
    model = str(tmp_path / "tiny.gguf")
    assert config == {
        "version": 1,
        "api-key": ["secret"],
        "models": {
            "3.10": {
                "model": model,
                "ctx-size": 512,
                "flash-attn": "on",
                "load-mode": "none",
                "chat-template-kwargs": '{"a": "3.10"}',
                "aliases": ["gpt-4o-mini"],
                "idle-unload": "60",
                "env": {"CUDA_VISIBLE_DEVICES": "0,1"},
                "preload": True,
            },
            "kept": {"model": model, "ctx-size": 4096, "pinned": True},
        },
    }
    subjects = ("--no-such", "LLAMA_ARG_THREADS", "stripParams", "docker", "group always")
    assert_lists(left_out, *subjects, "sendLoadingState", "shared")
    assert (tmp_path / "llamasup.toml").stat().st_mode & 0o077 == 0


def test_presets(imported, tmp_path):
    config, left_out = imported("presets.ini", PRESETS)
    chat = {"model": str(tmp_path / "tiny.gguf"), "threads": 3, "jinja": False, "preload": True}
    assert config["defaults"] == {"ctx-size": 512, "warmup": False}
    assert config["models"] == {"chat": chat}
    assert_lists(left_out, "stop-timeout", "--no-such", "nothing")


def test_a_config_is_never_overwritten(config, tmp_path):
    path = config("mine")
    (tmp_path / "presets.ini").write_text(PRESETS)
    result = llamasup("import", "presets.ini", cwd=tmp_path)
    assert (result.returncode, path.read_text()) == (2, "mine")


def test_llama_swaps_filters_become_presets_and_defaults(imported):
    config, notes = imported(
        "config.yaml",
        """\
macros: {cold: 0.1}
models:
  a:
    cmd: llama-server -m tiny.gguf --chat-template-kwargs '{"x":1}'
    aliases: [fast, other]
    filters:
      setParams: {"top_p?": 0.9, stop: [END], chat_template_kwargs: {y: 2}}
      setParamsByID:
        "${MODEL_ID}": {top_k: 7}
        "${MODEL_ID}:exact": {temperature: "${cold}", chat_template_kwargs: {think: false}}
        fast: {"max_tokens?": 5, top_k: 1, stream: true}
""",
    )
    model, shared = config["models"]["a"], {"model": "a", "top_p": 0.9, "stop": ["END"]}
    assert (model["top-p"], model["top-k"], model["aliases"]) == (0.9, 7, ["other"])
    assert json.loads(model["chat-template-kwargs"]) == {"x": 1, "y": 2}
    assert config["presets"] == {
        "a:exact": shared | {"temperature": 0.1, "chat_template_kwargs": {"think": False}},
        "fast": shared | {"max_tokens": 5, "top_k": 1, "chat_template_kwargs": {"y": 2}},
    }
    assert_lists(notes, "parameter stop", "a's own top_k", "parameter stream", "now defaults")
