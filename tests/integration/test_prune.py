"""`prune`, on a cache folder of the test's own."""

import os
import shutil

import filelock
import pytest

from llamasup.binary.pin import load_pin
from running import llamasup
from stores import put

OLD = "llama.cpp/0000000-00000000"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMASUP_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "home/cache"


def fill(cache, *folders):
    for age, folder in enumerate(reversed(folders)):
        for name in ("llama-server", "complete", "bin/python"):
            put(cache / folder, {name: __file__})
            os.utime(cache / folder / name, (0, 1000 - age))


def left(cache, folders):
    return [folder for folder in folders if (cache / folder).exists()]


def prune(*words, **more):
    result = llamasup("prune", *words, **more)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_prune_shows_first_and_frees_what_is_old(cache, tmp_path):
    assert "nothing to free" in prune()
    pin = f"llama.cpp/{load_pin().folder.name}"
    old = [
        f"{OLD}/cpu-11111111",
        f"{OLD}/source",
        f"{pin}/cpu-33333333.work",
        "environments/a-111111111111",
    ]
    current = [
        f"{pin}/cuda-22222222",
        f"{pin}/source",
        "environments/a-222222222222",
        "environments/b-111111111111",
    ]
    current.append("llama.cpp/unpatched-0000000")
    always = [f"{pin}/cpu-11111111", "converted/owner/repo", "prompts"]
    folders = [*old, *current, *always]
    fill(cache, *folders)
    (cache / pin / "default").symlink_to("cpu-11111111")
    (cache / f"{OLD}/default").symlink_to("cpu-11111111")
    parts = ["models--a--b/blobs/1.llamasup.incomplete", "models--a--b/blobs/2.incomplete"]
    put(tmp_path / "hub", dict.fromkeys(parts, __file__))

    shown = prune(stdin="n\n")
    assert shown.count("  free\n") == len(old) + 1 and "keep: the default build" in shown
    assert llamasup("prune").returncode == 2
    assert left(cache, folders) == folders
    prune(stdin="yes\n")
    assert left(cache, [OLD, *folders]) == [*current, *always]
    assert left(tmp_path / "hub", parts) == parts[1:]
    prune("--all", "--yes")
    assert left(cache, folders) == always


def test_prune_keeps_the_build_whose_settings_the_next_one_repeats(cache):
    earlier = f"llama.cpp/{load_pin().short_commit}-eeeeeeee"
    fill(cache, f"{earlier}/cpu-11111111", f"{earlier}/source")
    (cache / earlier / "default").symlink_to("cpu-11111111")
    prune("--all", "--yes")
    assert sorted(path.name for path in (cache / earlier).iterdir()) == ["cpu-11111111", "default"]


def test_prune_keeps_what_a_server_a_unit_or_a_build_needs(cache, server, serve, config, tmp_path):
    names = ("idle", "of-a-unit", "of-its-config", "named", "unused")
    builds = {name: cache / OLD / f"{name}-00000000" / "llama-server" for name in names}
    for path in builds.values():
        path.parent.mkdir(parents=True)
        shutil.copy(server, path)
    running = serve("models.a.model = 'tiny.gguf'", "--server", builds["idle"])
    path = config(f"server = '{builds['of-its-config']}'\nmodels.a.model = 'tiny.gguf'")
    unit = llamasup("service", "print", path, "--user", LLAMASUP_SERVER=str(builds["of-a-unit"]))
    (tmp_path / "config/systemd/user").mkdir(parents=True)
    (tmp_path / "config/systemd/user/llamasup.service").write_text(unit.stdout)
    building = ["llama.cpp/1111111-11111111/cpu-11111111.work", "llama.cpp/1111111-11111111/source"]
    fill(cache, *building)
    with filelock.FileLock(cache / "llama.cpp/1111111-11111111/cpu-11111111.lock"):
        prune("--all", "--yes", LLAMASUP_SERVER=str(builds["named"]))
    assert [name for name in names if not builds[name].exists()] == ["unused"]
    assert left(cache, building) == building
    running.close()
    prune("--yes")
    assert [name for name in names if builds[name].exists()] == ["of-a-unit", "of-its-config"]


def test_prune_leaves_what_other_programs_keep_in_the_same_folders(cache, tiny):
    theirs = [
        "llama.cpp/models--o--r/snapshots/1/m-Q8_0.gguf",
        "llama.cpp/owner/repo/m.gguf",
        "environments/production/settings",
        "chat-page/mine/index.html",
        "bisect/mine/log",
        "downloads/films/holiday.partial",
        f"{OLD}/my-copy",
    ]
    put(cache, dict.fromkeys(theirs, tiny))
    fill(cache, f"{OLD}/cpu-11111111")
    assert prune("--all", "--yes", LLAMA_CACHE=str(cache / "llama.cpp")).count("  free\n") == 1
    assert left(cache, [*theirs, f"{OLD}/cpu-11111111"]) == theirs
