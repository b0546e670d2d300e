"""scripts/bump.py and scripts/bisect_upstream.py."""

import dataclasses
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import bump
from generate_options import OPTIONS_MODULE, generated_files
from live_contract import live_contract
from llamasup.binary.pin import load_pin, sources_of
from llamasup.binary.source import prepare_source
from llamasup.errors import InputError
from llamasup.options.flags import Flag, Flags
from mini_upstream import git, make_upstream
from source_changes import CONTRACT, compare

SCRIPTS = Path(bump.__file__).parent
REAL_PIN = load_pin()


@pytest.fixture
def pin(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("LLAMASUP_HOME", str(tmp_path / "home"))
    return make_upstream(tmp_path)


def commit(pin, name, old, new):
    path = Path(pin.repository, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(path.read_text().replace(old, new) if old else new)
    git(pin.repository, "add", ".")
    git(pin.repository, "commit", "--quiet", "--message", f"Write {new}")
    return git(pin.repository, "rev-parse", "HEAD")


def test_the_report_needs_no_build(pin, tmp_path):
    old = bump.candidate(pin, pin.commit, None, tmp_path / "old")[1]
    commit(pin, "common/arg.cpp", "", "an option")
    head = commit(pin, "server.c", "stock", "reworded")
    new, tree = bump.candidate(pin, head, None, tmp_path / "new")
    assert (new.commit, new.tree) == (head, git(pin.repository, "rev-parse", "HEAD^{tree}"))
    changes = compare(old, tree, pin.patches, tmp_path)
    assert changes.touched == {"0001-first.patch": ["server.c"]}
    assert "hunk @@ -3 of server.c" in changes.failures["0001-first.patch"]
    assert {part: files for part, files in changes.contract.items() if files} == {
        "arguments": ["common/arg.cpp"]
    }


def test_a_tree_must_be_its_commit(pin, tmp_path):
    assert bump.candidate(pin, pin.repository, None, tmp_path / "a")[0].commit == pin.commit
    git(pin.repository, "archive", "-o", tmp_path / "source.tar", "HEAD")
    with pytest.raises(InputError, match="--commit"):
        bump.candidate(pin, str(tmp_path / "source.tar"), None, tmp_path / "b")
    with pytest.raises(InputError, match="Leave --commit out"):
        bump.candidate(pin, pin.repository, "1" * 40, tmp_path / "d")
    Path(pin.repository, "server.c").write_text("edited")
    with pytest.raises(InputError, match="differs from its commit"):
        bump.candidate(pin, pin.repository, None, tmp_path / "c")


@pytest.mark.timeout(600)
def test_a_bump_to_the_pin_itself_runs_every_step_and_changes_nothing(tmp_path):
    source = shutil.copytree(prepare_source(REAL_PIN, print), tmp_path / "source")
    for patch in reversed(REAL_PIN.patches):
        git(source, "apply", "--reverse", patch)
        for name in sources_of(patch):
            (source / name).unlink()
    project = shutil.copytree(
        SCRIPTS.parent, tmp_path / "project", ignore=shutil.ignore_patterns(".*")
    )
    command = [sys.executable, project / "scripts" / "bump.py", source, "--commit", REAL_PIN.commit]
    variables = os.environ | {"PYTHONPATH": str(project)}
    report = subprocess.check_output(command, text=True, env=variables)
    assert "0 files changed" in report
    assert "Options:\n  unchanged" in report
    assert "The pin has moved" in report
    for name in ("vendor-build/pin.toml", "llamasup/options/generated.py"):
        assert (project / name).read_text() == (SCRIPTS.parent / name).read_text()


def test_a_stale_mirror_is_dropped_from_the_pin():
    table = tomllib.loads(bump.pin_file(dataclasses.replace(REAL_PIN, commit="1", mirror=None)))
    assert (table["commit"], "mirror" in table, "converter" in table) == ("1", False, True)


def test_the_contracts_files_exist_in_the_pin():
    source = prepare_source(REAL_PIN, print)
    patterns = [pattern for some in CONTRACT.values() for pattern in some]
    assert [pattern for pattern in patterns if not list(source.glob(pattern))] == []


async def test_the_live_contract_shows_a_real_step(binaries, tiny):
    old, new = [await live_contract(binaries(name).path, tiny) for name in ("b6191", "pin")]
    assert {"/props: total_slots", "/metrics: llamacpp:n_decode_total"} <= old & new
    assert {"/props: is_sleeping", "/completion: timings.cache_n"} <= new - old


def test_an_option_without_a_type_fails(flags):
    more = Flags([*flags, Flag(("--one",), 1), Flag(("--two",), 1), Flag(("--switch",))])
    with pytest.raises(InputError) as caught:
        generated_files(more)
    assert [fault.split()[0] for fault in caught.value.faults] == ["--one", "--two"]


def test_an_option_that_upstream_drops_leaves_no_field_and_no_choices(flags):
    kept = Flags(flag for flag in flags if not {"--top-k", "--pooling"} & set(flag.names))
    module = {}
    exec(generated_files(kept)[OPTIONS_MODULE], module)
    assert {"top_k", "top_p", "pooling"} & set(module["Fields"].model_fields) == {"top_p"}
    assert "top_k" not in module["PINNED"] and "Pooling" not in module


WORKS = [
    "sh",
    "-c",
    '! "$LLAMASUP_SERVER" | grep -q broken && [ -e marker ] && [ -z "$GIT_CEILING_DIRECTORIES" ]',
]


@pytest.fixture
def bisect(pin, tmp_path):
    (tmp_path / "marker").touch()  # the command runs in the caller's folder

    def run(good, bad):
        script = [sys.executable, SCRIPTS / "bisect_upstream.py", "--backend", "cpu"]
        command = [*script, "--repository", "upstream", good, bad, "--", *WORKS]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    return run


def test_bisect_finds_the_commit_past_ones_that_do_not_build(pin, bisect, tmp_path):
    commit(pin, "notes", "", "one")
    commit(pin, "server.c", "return 0;", "return 0")
    commit(pin, "notes", "", "two")
    commit(pin, "notes", "", "three")
    commit(pin, "server.c", "return 0", "return 0;")
    culprit = commit(pin, "server.c", "stock", "broken")
    commit(pin, "notes", "", "four")
    result = bisect("HEAD~7", "HEAD")
    assert result.stdout == f"{culprit} Write broken\n", result.stderr
    assert "does not build" in result.stderr
    assert (tmp_path / "home" / "steps").read_text().split() == ["first", "second"]  # incremental


def test_bisect_confirms_both_ends(pin, bisect):
    fine = commit(pin, "notes", "", "one")
    broken = commit(pin, "server.c", "stock", "broken")
    for good, bad, cause in [
        (pin.commit, fine, "another BAD"),
        (broken, broken, "another GOOD"),
        (pin.commit, "no-such-tag", "has no no-such-tag"),
    ]:
        result = bisect(good, bad)
        assert (result.returncode, cause in result.stderr) == (2, True), result.stderr


def test_bisect_does_not_guess_among_commits_that_do_not_build(pin, bisect):
    commit(pin, "server.c", 'stock");', 'broken")')
    result = bisect(pin.commit, commit(pin, "server.c", 'broken")', 'broken");'))
    assert (result.returncode, result.stdout) == (1, "")
    assert "No single commit" in result.stderr
