"""Which table `tune` works on, and how `--write` changes a config."""

import os
import tomllib
from pathlib import Path

import pytest

from llamasup.errors import InputError
from llamasup.tune.config_file import add_keys, check_edit, check_path
from llamasup.tune.request import read_request
from llamasup.tune.target import find_target

FILE = Path("llamasup.toml")
COMMENTED = """\
# My models.
port = 9000  # not the usual one

[defaults]
threads = 3

[models.chat]  # the main one
model = 'a.gguf'
c = "8k"   # enough
{}
# This one is for tests.
[models.other]
model = "b.gguf"
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        Path(f"{name}.gguf").touch()
    FILE.write_text(COMMENTED.format(""))


def target(words):
    return find_target(read_request(words.split()))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_keys_are_added_and_all_else_stays(newline):
    FILE.write_text(COMMENTED.format(""), newline=newline)
    FILE.chmod(0o640)
    Path("link.toml").symlink_to(FILE)
    before = set(Path().iterdir())
    add_keys(Path("link.toml"), "chat", {"parallel": 8, "kv-unified": True})
    expected = COMMENTED.format("parallel = 8\nkv-unified = true\n").replace("\n", newline)
    assert FILE.read_bytes().decode() == expected
    assert (FILE.stat().st_mode & 0o777, set(Path().iterdir())) == (0o640, before)


@pytest.mark.parametrize(
    "text",
    [
        'models.chat.model = "a.gguf"  # kept',
        'models.chat = { model = "a.gguf" }  # kept',
        'models = { chat = { model = "a.gguf" } }  # kept',
        '[models]\nchat.model = "a.gguf"  # kept\nother.model = "b.gguf"\nchat.temp = 0',
        '[models.chat]\nmodel = "a.gguf"\n# kept\n[models.chat.env]\nA = "b"',
        '[models.chat]\nmodel = "a.gguf"\n[defaults]\ntemp = 0 # kept\n[models.chat.env]\nA = "b"',
    ],
)
def test_every_way_of_writing_a_table_can_be_edited(text):
    FILE.write_text(text)
    expected = tomllib.loads(text)
    expected["models"]["chat"]["parallel"] = 8
    add_keys(FILE, "chat", {"parallel": 8})
    assert tomllib.loads(FILE.read_text()) == expected
    assert "# kept" in FILE.read_text()
    assert "# kept\nparallel" not in FILE.read_text() or text.endswith("# kept")


def test_a_new_table_goes_to_the_end_and_a_new_file_is_made():
    table = '[models."c.5"]\nmodel = "c.gguf"\n'
    for path in (FILE, Path("new.toml")):
        add_keys(path, "c.5", {"model": "c.gguf"})
    assert FILE.read_text() == f"{COMMENTED.format('')}\n{table}"
    assert Path("new.toml").read_text() == table


@pytest.mark.parametrize(
    "text",
    [
        COMMENTED.format("parallel = 2\n"),
        COMMENTED.format("np = 2\n"),
        "[models.chat",
        "models = 1",
        '[models.renamed]\nmodel = "a.gguf"',
    ],
)
def test_a_config_that_was_edited_meanwhile_is_not_harmed(text):
    FILE.write_text(text)
    with pytest.raises(InputError):
        add_keys(FILE, "chat", {"parallel": 8})
    assert FILE.read_text() == text


def test_what_cannot_be_written_is_known_beforehand():
    for path in ("a.gguf", ".", "missing/llamasup.toml", os.devnull):
        with pytest.raises(InputError, match="--write"):
            check_path(Path(path))
    FILE.write_text('models = { chat = { model = "a.gguf" } }')
    with pytest.raises(InputError, match="cannot be edited safely"):
        check_edit(FILE, "c", {"model": "c.gguf"})


@pytest.mark.parametrize("words", ["chat", "chat -c 8k", f"./a.gguf --write {FILE}"])
def test_a_model_is_found_by_its_name_or_its_file_and_keeps_its_options(words):
    found = target(words)
    (entry,) = found.config.entries
    assert (found.name, found.own) == ("chat", {})
    assert (entry.options.ctx_size, entry.options.threads, entry.options.port) == (8192, 3, 0)


def test_a_file_without_write_ignores_the_config_as_run_does():
    assert target("a.gguf").config.entries[0].options.threads is None


def test_the_command_line_is_written_too_but_not_its_secrets_or_the_servers_options():
    found = target(f"c.gguf -fa on --allow-cpu --port 1 --api-key k --hf-token t --write {FILE}")
    assert found.own == {"model": str(Path.cwd() / "c.gguf"), "flash-attn": "on", "allow-cpu": True}
    assert found.config.entries[0].options.threads == 3
    assert target(f"hf:a/b:Q8_0 --write {FILE}").own == {"model": "hf:a/b:Q8_0"}


def test_the_command_line_wins_but_never_replaces_a_saved_value():
    assert target("chat -c 4k").config.entries[0].options.ctx_size == 4096
    with pytest.raises(InputError, match=r"llamasup.toml:9: .* another value"):
        target(f"chat -c 4k --write {FILE}")


@pytest.mark.parametrize("text", ["models = 3", "models = [1]", "[models.chat]\nc = 'many'"])
def test_a_faulty_config_is_named_before_an_unknown_model(text):
    FILE.write_text(text)
    with pytest.raises(InputError, match=f"^{FILE}:"):
        target("caht")


def test_pinned_models_keep_their_room():
    FILE.write_text(COMMENTED.format("") + "pinned = true\n")
    assert [one.name for one in target("chat").config.entries] == ["chat", "other"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.gguf --clients 0", "--clients"),
        ("a.gguf --minutes soon", "--minutes"),
        ("a.gguf --write", "needs a value"),
        ("a.gguf --client 3", "--clients"),
        ("a.gguf --max-loaded 2", "several models"),
        ("--clients 3", "No model is named"),
        (f"{FILE}", "is a config"),
        ("caht", rf"caht is not among the models of {FILE} \(chat, other\)"),
        (f"caht --write {FILE}", rf"caht is not among the models of {FILE} \(chat, other\)"),
        ("chat --write typo.toml", r"chat is not among the models of typo.toml \(none\)"),
        (f"c.gguf --alias chat --write {FILE}", "another model"),
    ],
)
def test_wrong_input_is_refused(words, message):
    with pytest.raises(InputError, match=message):
        target(words)
