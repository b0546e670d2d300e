"""Reading llamasup.toml and folders, and checking every model before anything starts."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import llamasup
from llamasup.options.readers import duration
from llamasup.plan.config.command import plan_serve_command
from llamasup.plan.config.config import read_config
from running import llamasup as command
from tiny_model import write_tiny_adapter, write_tiny_model, write_tiny_projector

DESIGNED = """\
port = 8080
memory = "24GiB"
max-loaded = 2
max-wait = "20s"

[defaults]
flash-attn = "on"

[models.chat]
model = "tiny.gguf"
ctx-size = "32k"
aliases = ["gpt-4o-mini"]
idle-unload = "10m"
"""


@pytest.fixture
def plan(events):
    return lambda *words: plan_serve_command([str(word) for word in words], events.append)


@pytest.fixture
def faults(config, plan):
    def find(text):
        path = config(text)
        with pytest.raises(llamasup.InputError) as caught:
            plan(path)
        return [fault.replace(f"{path.parent}/", "") for fault in caught.value.faults]

    return find


def essence(path):
    parsed = read_config(path)
    (entry,) = parsed.entries
    return parsed.faults, parsed.settings, entry.options, entry.policy


@pytest.mark.parametrize(
    "as_saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("ctx-size", "ctx_size").replace("max-", "max_"),
        lambda text: text.replace('ctx-size = "32k"', "c = 32768").replace('"20s"', "20"),
        lambda text: text.replace('"on"', "true").replace("24GiB", "24G"),
        lambda text: text.replace('["gpt-4o-mini"]', '"gpt-4o-mini"').replace("10m", "600 s"),
        lambda text: text.replace('"tiny', '"~/tiny'),
        lambda text: f"version = 1\n{text}",
    ],
)
def test_files_as_people_save_them(config, as_saved, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    expected = essence(path := config(DESIGNED))
    assert expected[0] == []
    assert (expected[2].model, expected[3].idle_unload) == (tmp_path / "tiny.gguf", 600)
    path.write_bytes(as_saved(DESIGNED).encode())
    assert essence(path) == expected


@pytest.mark.parametrize(
    ("written", "seconds"), [(1.5, 1.5), ("250ms", 0.25), ("1h30m", 5400), ("2 min", 120)]
)
def test_durations(written, seconds):
    assert duration(written) == seconds


def test_faults_come_at_once_with_file_line_and_fix(faults):
    found = faults("""\
        max-wait = "soon"
        ctx-size = 1
        [defaults]
        temp = "0,7"
        chat-template-kwargs = '''
        {"a": 1}
        '''
        [models.a]
        model = "gone.gguf"
        idle-unlod = 5
        port = 1
        aliases = ["b"]
        [models.b]
        model = "tiny.gguf"
        flash-attn = "off"
        ctv = "q8_0"
        replicas = 3
        env = [{ A = 1 }, { A = 2 }]
        [models.c]
        [models.qwen2.5]
        model = "tiny.gguf"
        """)
    expected = [
        ("llamasup.toml:1: --max-wait", "20s, 10m"),
        ("llamasup.toml:2: ctx-size", "under [defaults]"),
        ("llamasup.toml:4: [defaults] --temp", "0.7"),
        ("llamasup.toml:9: [models.a] The model gone.gguf", "Check the path"),
        ("llamasup.toml:10: [models.a] idle-unlod", "Did you mean idle-unload?"),
        ("llamasup.toml:11: [models.a] port", "above the first"),
        ("llamasup.toml:12: [models.a] The name 'b'", "Choose another"),
        ("llamasup.toml:16: [models.b] --cache-type-v", "--flash-attn on"),
        ("llamasup.toml:18: [models.b] env", "2 tables for 3 replicas"),
        ("llamasup.toml:19: [models.c] No model", "Add model ="),
        ("llamasup.toml:20: [models.qwen2] 5", '[models."qwen2.5"]'),
    ]
    assert len(found) == len(expected), found
    for fault, (start, fix) in zip(found, expected, strict=True):
        assert fault.startswith(start) and fix in fault


@pytest.mark.parametrize(
    ("text", "start", "fix"),
    [
        ("\n[models.a]\nctx-size = 32k", "llamasup.toml:3: This is not TOML", '("32k")'),
        ('[models.a]\nmodel = "C:\\models"', "llamasup.toml:2:", "backslash"),
        ("version = 2", "llamasup.toml:1: version 2", "Upgrade"),
        ("", "llamasup.toml: There is no model", "[models.chat]"),
        ("[models.a]\nmodel='tiny.gguf'\nc=1\nctx_size=2", "llamasup.toml:4:", "Keep one"),
        ("[models.a]\nmodel='tiny.gguf'\nenv={LLAMA_ARG_CTX_SIZE=1}", "llamasup.toml:3:", "itself"),
        ("memory='30M'\n[models.a]\nmodel='tiny.gguf'", "llamasup.toml:2: [models.a] It", "raise"),
        ("memory={CUDA3='8G'}\n[models.a]\nmodel='tiny.gguf'", "llamasup.toml:1:", "from host"),
        (
            "max-loaded=1\n[defaults]\nmodel='tiny.gguf'\n[models.a]\npinned=true\n[models.b]",
            "llamasup.toml:6: [models.b] max-loaded is 1",
            "Raise it",
        ),
        (
            "max-loaded=1\n[defaults]\nmodel='tiny.gguf'\npreload=true\n[models.a]\n[models.b]",
            "llamasup.toml:1: max-loaded has no room for a, b",
            "preload fewer",
        ),
    ],
)
def test_one_fault(faults, text, start, fix):
    (fault,) = faults(text)
    assert fault.startswith(start) and fix in fault


def test_a_model_wins_over_the_command_line_which_wins_over_the_rest(config, plan):
    path = config("""
        port = 1
        defaults = { model = "tiny.gguf", ctx-size = 256, no-warmup = true }
        models = { a = {}, b = { c = 1024, warmup = true } }
    """)
    fleet = plan(path, "--port", 2, "-c", 512)
    options = [model.replicas[0].options for model in fleet.models]
    assert fleet.access.port == 2
    assert [(one.ctx_size, one.warmup) for one in options] == [(512, False), (1024, True)]


def test_a_folder_needs_no_config(plan, tmp_path, tiny, embedder, reranker):
    for name in ("one/chat.gguf", "two/chat.gguf", "eyes/sees.GGUF", ".hidden/a.gguf"):
        (tmp_path / name).parent.mkdir()
        shutil.copy(tiny, tmp_path / name)
    write_tiny_projector(tmp_path / "eyes" / "mmproj.gguf")
    write_tiny_adapter(tmp_path / "adapter.gguf")
    write_tiny_model(tmp_path / "split.gguf", tensors_per_shard=10)
    (tmp_path / "e.gguf").symlink_to(embedder)
    (tmp_path / "r.gguf").symlink_to(reranker)
    models = {model.name: model for model in plan(tmp_path).models}
    chats = dict.fromkeys(("split", "sees", "one/chat", "two/chat"), "chat")
    assert {name: models[name].kind for name in models} == {
        "e": "embedding",
        "r": "rerank",
        **chats,
    }
    assert models["sees"].replicas[0].options.mmproj == tmp_path / "eyes" / "mmproj.gguf"


def test_a_config_in_python_is_read_as_a_file_is():
    options = llamasup.Options(model="a.gguf", ctx_size=8)
    config = llamasup.Config(max_loaded=1, models={"a": options, "b": {"model": "b", "pinned": 1}})
    assert read_config(config.source).entries[0].options.model == Path("a.gguf").absolute()
    with pytest.raises(llamasup.InputError, match=r"\[models.a\] replicas 0 is out of range"):
        llamasup.Config(models={"a": {"model": "a.gguf", "replicas": 0}})


def test_check_and_serve_on_the_command_line(config, tmp_path):
    path = config(DESIGNED)
    argv = json.loads(command("check", path, "--json").stdout)["models"]["chat"]["argv"]
    assert argv[1:3] == ["--model", str(tmp_path / "tiny.gguf")]
    config(DESIGNED + "temp = 'hot'")
    result = command("serve", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "llamasup.toml:14: [models.chat] --temp" in result.stderr


@pytest.mark.parametrize(
    ("setting", "start"),
    [
        (
            "server = 'old --threads build/llama-server'",
            "llamasup.toml:4: [models.a] old --threads",
        ),
        ("extra = { --threadz = 1 }", "llamasup.toml:1: [models.a] --threadz"),
    ],
)
def test_an_option_that_a_message_only_mentions_is_not_blamed(faults, setting, start):
    (fault,) = faults(f"[models.a]\nmodel = 'tiny.gguf'\nthreads = 1\n{setting}")
    assert fault.startswith(start) and "--threads" in fault


def test_a_path_in_a_variable_is_not_taken_for_a_key_of_the_config(faults, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_API_KEY_FILE", "keys --port 80")
    (fault,) = faults("port = 80\n[models.a]\nmodel = 'tiny.gguf'")
    assert fault.startswith("llamasup.toml:2: [models.a] LLAMA_ARG_API_KEY_FILE keys --port 80")


def test_a_conflict_with_the_command_line_points_at_the_configs_side(config, plan):
    path = config("[models.a]\nmodel = 'tiny.gguf'\nflash-attn = 'off'")
    with pytest.raises(llamasup.InputError, match=r"toml:3: \[models.a\] --cache-type-v"):
        plan(path, "-ctv", "q8_0")


def test_faults_are_strings_that_keep_their_data_when_pickled(config, plan):
    with pytest.raises(llamasup.InputError) as caught:
        plan(config("[models.a]\nmodel = 'tiny.gguf'\nc = 'many'"))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert [(fault.option, fault.line) for fault in copy.faults] == [("ctx_size", 3)]
    assert copy.faults == (str(caught.value),)
    assert type(str(copy)) is str
