"""Folders as people have them: caches, quantization folders, side files and broken copies."""

import shutil

import pytest

from llamasup.errors import InputError
from llamasup.events import Level
from llamasup.plan.config.command import plan_serve_command
from running import CHAT, chat, llamasup
from stores import cache_repository, put
from tiny_model import write_tiny_model, write_tiny_projector


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def projector(tmp_path):
    return write_tiny_projector(tmp_path / "projector.gguf")


@pytest.fixture
def plan(folder, events):
    """The options of each model that the folder serves, by name."""

    def run(*words):
        spec = plan_serve_command([str(folder), *words], events.append)
        return {model.name: model.replicas[0].options for model in spec.models}

    return run


def projectors(models):
    return {name: one.mmproj and one.mmproj.name for name, one in models.items()}


def warnings(events):
    return "\n".join(event.text for event in events if event.level is Level.WARNING)


def test_a_hub_cache_is_served_at_its_latest_revision(folder, plan, tiny, projector):
    files = {"m-Q4_K_M.gguf": tiny, "mmproj-F16.gguf": projector}
    cache_repository(folder / "hub", "owner/repo", files | {"Q8_0/m-Q8_0.gguf": tiny}, "1" * 40)
    latest = cache_repository(folder / "hub", "owner/repo", files, "2" * 40)
    (latest / "m-F16.gguf").symlink_to("../../blobs/gone")
    models = plan()
    assert projectors(models) == {
        "owner/repo:Q4_K_M": "mmproj-F16.gguf",
        "owner/repo:Q8_0": "mmproj-F16.gguf",
    }
    assert models["owner/repo:Q4_K_M"].model == latest / "m-Q4_K_M.gguf"


def test_deeper_files_are_served_and_take_no_name_away(folder, plan, tiny):
    put(folder, dict.fromkeys(["a/x.gguf", "o/r/Q8_0/x.gguf", "o/r/F16/y.gguf"], tiny))
    assert {name: str(one.model.relative_to(folder)) for name, one in plan().items()} == {
        "x": "a/x.gguf",
        "o/r/Q8_0/x": "o/r/Q8_0/x.gguf",
        "y": "o/r/F16/y.gguf",
    }


def test_broken_files_block_no_other_model(folder, plan, tiny, events):
    put(folder, {"whole.gguf": tiny, "later-00002-of-00002.gguf": tiny})
    (folder / "half.gguf").write_bytes(tiny.read_bytes()[:100_000])
    (folder / "link.gguf").symlink_to("gone.gguf")
    (folder / "mmproj.gguf").touch()
    assert list(plan()) == ["whole"]
    said = warnings(events)
    assert "Skipping half" in said and "is cut short" in said
    assert "Skipping link" in said and "is a link to gone.gguf" in said
    assert "Skipping later" in said and "mmproj.gguf is empty" in said
    (folder / "whole.gguf").unlink()
    with pytest.raises(InputError, match="is cut short"):
        plan()


def test_a_model_that_does_not_suit_the_options_blocks_no_other(folder, plan, tiny, events):
    put(folder, {"wide.gguf": tiny})
    write_tiny_model(folder / "narrow.gguf", heads=8)
    assert list(plan("-ctk", "q8_0")) == ["wide"]
    assert "Skipping narrow: --cache-type-k" in warnings(events)
    with pytest.raises(InputError, match="head size"):
        (folder / "wide.gguf").unlink()
        plan("-ctk", "q8_0")


def test_a_reload_follows_a_copy_and_keeps_a_model_that_is_being_replaced(folder, launch, tiny):
    put(folder, {"a.gguf": tiny})
    (folder / "b.gguf").write_bytes(tiny.read_bytes()[:100_000])
    running = launch(folder, verb="serve")
    shutil.copy(tiny, folder / "b.gguf")
    (folder / "a.gguf").write_bytes(b"")
    assert "Added: b\nFailed: a" in llamasup("reload", "--url", running.url).stdout
    assert running.http.post(CHAT, json=chat(2, model="b")).is_success


def test_side_files_are_not_models_but_lookalikes_are(folder, plan, tiny):
    models = ["x-mtp-Q8_0", "x-Q4_K_M-imatrix"]
    put(folder, {f"{name}.gguf": tiny for name in (*models, "mtp-x", "eagle3-x", "imatrix_x")})
    write_tiny_model(folder / "head.gguf", architecture="eagle3")
    assert sorted(plan()) == sorted(models)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            "x-Q4_K_M x-Q8_0 mmproj-F32 mmproj-F16",
            {"x-Q4_K_M": "mmproj-F16.gguf", "x-Q8_0": "mmproj-F16.gguf"},
        ),
        (
            "o/r/Q8_0/x-Q8_0 o/r/UD-Q4_K_XL/x-UD-Q4_K_XL o/r/mmproj o/other/y",
            {"x-Q8_0": "mmproj.gguf", "x-UD-Q4_K_XL": "mmproj.gguf", "y": None},
        ),
        ("x-Q8_0 y-Q8_0 mmproj-x-f16", {"x-Q8_0": "mmproj-x-f16.gguf", "y-Q8_0": None}),
        ("x y mmproj-x mmproj-y", {"x": "mmproj-x.gguf", "y": "mmproj-y.gguf"}),
        ("x y mmproj", {"x": None, "y": None}),
        ("tuned mmproj-base", {"tuned": "mmproj-base.gguf"}),
    ],
)
def test_projectors_are_paired(folder, plan, tiny, projector, files, expected):
    put(folder, {f"{one}.gguf": projector if "mmproj" in one else tiny for one in files.split()})
    assert projectors(plan()) == expected
    assert projectors(plan("--no-mmproj")) == dict.fromkeys(expected)


def test_a_projector_of_another_width_is_not_paired(folder, plan, embedder, projector, events):
    put(folder, {"x.gguf": embedder, "mmproj-x.gguf": projector})
    assert projectors(plan()) == {"x": None}
    assert "mmproj-x.gguf does not clearly match" in warnings(events)
