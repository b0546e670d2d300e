"""`llamasup import`."""

import json
import shutil
import tomllib

import httpx
import pytest

from llamasup.options.argv import parse_words
from llamasup.options.flags import Flags
from llamasup.options.generated import PINNED
from llamasup.options.model import given
from other_servers import older_server
from running import bare_server, llamasup
from tiny_model import write_tiny_projector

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
      # ${server} is a macro of two lines, and ${nothing} is none
      ${server} -m "tiny.gguf" \\
      -fa --no-mmap --no-such --chat-template-kwargs '{"a": "${MODEL_ID}"}'
    aliases: [gpt-4o-mini]
    env: ["CUDA_VISIBLE_DEVICES=0,1", "LLAMA_ARG_THREADS=3"]
    filters: {stripParams: top_p}
  kept:
    cmd: ${server} --model tiny.gguf
  boxed:
    cmd: docker run image
routing:
  router:
    settings:
      groups:
        always: {persistent: True, swap: no, members: [kept, boxed]}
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
    def run(name, text, check=0):
        (tmp_path / name).write_bytes(("\ufeff" + text).replace("\n", "\r\n").encode())
        result = llamasup("import", name, cwd=tmp_path, TEAM_KEY="secret")
        assert result.returncode == 0, result.stderr
        checked = llamasup("check", tmp_path / "llamasup.toml")
        assert checked.returncode == check, checked.stderr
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
                "threads": 3,
                "idle-unload": 60,
                "env": {"CUDA_VISIBLE_DEVICES": "0,1"},
                "preload": True,
            },
            "kept": {"model": model, "ctx-size": 4096, "pinned": True},
        },
    }
    subjects = ("--no-such", "stripParams", "docker", "group always")
    assert_lists(left_out, *subjects, "sendLoadingState, shared", "became pinned")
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


def swap(*commands, more=""):
    models = {f"m{number}": {"cmd": command} for number, command in enumerate(commands)}
    return f"models: {json.dumps(models)}\n{more}"


def test_windows_paths_keep_their_backslashes(imported, tmp_path):
    (tmp_path / "O'Neil").mkdir()
    shutil.copy(tmp_path / "tiny.gguf", tmp_path / "O'Neil")
    first = r"""C:\llama\llama-server.exe -m "D:\my models\new.gguf" --lora \\nas\a\b.gguf"""
    second = r"""llama-server.exe -m O'Neil\tiny.gguf --chat-template-kwargs "{\"a\":1}" """
    config, notes = imported("config.yaml", swap(first, second), check=2)
    assert config["models"] == {
        "m0": {"model": r"D:\my models\new.gguf", "lora": [r"\\nas\a\b.gguf"]},
        "m1": {"model": str(tmp_path / "O'Neil/tiny.gguf"), "chat-template-kwargs": '{"a":1}'},
    }
    assert_lists(notes, r"C:\llama\llama-server.exe", "To fix: m0: --lora", "To fix: m0: The model")


def test_variables_become_options_before_any_build_and_stay_private(config, tmp_path):
    config("")
    (tmp_path / "config.yaml").write_text(
        "models: {a: {cmd: llama-server -m tiny.gguf, env: [LLAMA_ARG_CTX_SIZE=512, TOKEN=abc]}}"
    )
    no_build = {"LLAMASUP_SERVER": "", "LLAMASUP_HOME": str(tmp_path / "home")}
    assert llamasup("import", "config.yaml", "-o", "a.toml", cwd=tmp_path, **no_build).stdout
    model = tomllib.loads((tmp_path / "a.toml").read_text())["models"]["a"]
    assert (model["ctx-size"], model["env"]) == (512, {"TOKEN": "abc"})
    assert (tmp_path / "a.toml").stat().st_mode & 0o077 == 0


def test_options_are_read_against_the_binary_that_will_run(imported, tmp_path):
    old = older_server("b6999")
    options = "-m tiny.gguf --no-mmap --draft-max 8 --top-k 0.0 --fit off"
    config, notes = imported("config.yaml", swap(f"{old} {options}", f"llama-server {options}"))
    both = {"model": str(tmp_path / "tiny.gguf"), "top-k": 0}
    assert config["models"] == {
        "m0": both | {"server": str(old), "extra": {"--no-mmap": True, "--draft-max": "8"}},
        "m1": both | {"load-mode": "none", "spec-draft-n-max": 8, "fit": False},
    }
    assert_lists(notes, "m0: --fit is not in this llama-server")


def test_what_check_would_refuse_is_mended_and_listed(imported, tmp_path):
    command = "llama-server -m tiny.gguf --alias same -ngl 99 --no-kv-unified --top-k 0.9"
    config, notes = imported("config.yaml", swap(command, command))
    model = {"model": str(tmp_path / "tiny.gguf"), "n-gpu-layers": 99, "allow-cpu": True}
    model["top-k"] = 0
    assert config["models"] == {"m0": model | {"aliases": ["same"]}, "m1": model}
    subjects = ("m1: the alias same", "m0, m1: --no-kv-unified", "0.9 as 0", "allow-cpu was added")
    assert_lists(notes, *subjects)


@pytest.mark.parametrize(
    ("rules", "limit"),
    [
        ("groups: {one: {members: [m0, m1]}}", 1),
        ("groups: {both: {swap: False, members: [m0, m1]}}", None),
        ("routing: {router: {use: matrix, settings: {matrix: {sets: {a: m0 & m1}}}}}", None),
    ],
)
def test_models_take_turns_only_where_they_did(imported, rules, limit):
    config, notes = imported("config.yaml", swap(*["llama-server -m tiny.gguf"] * 2, more=rules))
    assert config.get("max-loaded") == limit
    assert_lists(notes, *[] if limit else ["rules for swapping"])


def test_a_filters_values_have_the_types_that_yaml_gives_them(imported):
    config, _ = imported(
        "config.yaml",
        """\
macros: {quiet: {enable_thinking: False}}
models:
  a:
    cmd: llama-server -m tiny.gguf
    ttl: ~
    filters: {setParamsByID: {b: {stop: ["1"], min_p: 1e-2, chat_template_kwargs: "${quiet}"}}}
""",
    )
    fields = {"stop": ["1"], "min_p": 0.01, "chat_template_kwargs": {"enable_thinking": False}}
    assert config["presets"] == {"b": {"model": "a", **fields}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (swap("llama-server -m a.gguf", more="apiKeys: ['${env.UNSET}']"), "would be open"),
        ("models: {a: {cmd: x}, a: {cmd: y}}", "a is given twice"),
        (swap("llama-server -m 'a.gguf"), "never closed"),
        (swap("${a}", more="macros: {a: '${a}${a}'}"), "never end"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    result = llamasup("import", "config.yaml", cwd=tmp_path)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_quoted_values_and_removed_switches_of_a_preset(imported, tmp_path):
    config, notes = imported(
        "presets.ini",
        """\
[*]
mmap = false
[a]
model = "tiny.gguf" ; a comment
c = "512"
samplers = "top_k;temperature"
chat-template-kwargs = '{"a": "#"}'
mlock = on
[b]
model = tiny.gguf
direct-io = true
top-k = 0.0
""",
    )
    model = {"model": str(tmp_path / "tiny.gguf")}
    quoted = {"samplers": ["top_k", "temperature"], "chat-template-kwargs": '{"a": "#"}'}
    assert config["models"] == {
        "a": model | quoted | {"ctx-size": 512, "load-mode": "mlock"},
        "b": model | {"load-mode": "dio", "top-k": 0},
    }
    assert notes == []


def test_presets_are_read_as_the_router_reads_them(imported, server, tmp_path):
    (tmp_path / "eyes").mkdir()
    shutil.copy(tmp_path / "tiny.gguf", tmp_path / "eyes" / "any.gguf")
    write_tiny_projector(tmp_path / "eyes" / "mmproj-any.gguf")
    text = f"""\
[*]
no-warmup = true
swa-full = true
samplers = top_k;temperature
[tiny]
warmup = 1
swa-full = off
ctx-size = 256
c = 512
[eyes]
cont-batching = False
[named:ud-q4_k_m]
model = {tmp_path}/tiny.gguf
"""
    config, notes = imported("presets.ini", text)
    assert_lists(notes, "ends samplers at its first ;", "reads cont-batching = False as true")
    (tmp_path / "presets.ini").write_text(text)  # It cannot read a byte order mark.
    router = ("--models-preset", tmp_path / "presets.ini", "--models-dir", tmp_path)
    with bare_server(server, *router) as (url, _):
        listed = httpx.get(f"{url}/models", trust_env=False).json()["data"]
    theirs = {one["id"]: one["status"]["args"][1:] for one in listed}
    ours = json.loads(llamasup("check", tmp_path / "llamasup.toml", "--json").stdout)["models"]
    for name, table in config["models"].items():
        argv = theirs[table.get("aliases", [name])[0]]
        assert meaning(argv) == meaning(ours[name]["argv"][1:])


def meaning(argv):
    line = parse_words(argv, Flags(PINNED.values()))
    assert line.faults == []
    of_the_router = dict.fromkeys(("host", "port", "alias", "threads", "log_colors"))
    return given(line.options.replace(**of_the_router))
