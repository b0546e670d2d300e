"""A reload applies all of a config or none of it, and only what it touches can fail it."""

import json

import pytest

from running import CHAT, chat, llamasup, until, workers
from tiny_model import write_tiny_adapter, write_tiny_model


def status_with(running, key, model):
    return running.http.post(CHAT, json=chat(1, model=model), headers={"x-api-key": key})


def reload(running, *words, key="old"):
    return llamasup("reload", "--url", running.url, "--api-key", key, *words)


@pytest.mark.parametrize("limit", ["", "max-loaded = 1"], ids=["beside", "swap"])
def test_a_failed_reload_changes_nothing(serve, config, tmp_path, limit):
    write_tiny_model(tmp_path / "future.gguf", architecture="future")
    running = serve(f"{limit}\napi-key = 'old'\nmodels.a = {{model = 'tiny.gguf', pinned = true}}")
    config(f"{limit}\napi-key = 'new'\nmodels.b = {{ model = 'future.gguf', pinned = true }}")
    assert reload(running).returncode == 1
    assert status_with(running, "old", "a").status_code == 200
    assert status_with(running, "old", "b").status_code == 404
    assert status_with(running, "new", "a").status_code == 401


def test_one_model_that_cannot_load_keeps_the_others_as_they_were(serve, config, tmp_path):
    write_tiny_model(tmp_path / "future.gguf", architecture="future")
    text = "defaults = {{preload=true, c={}}}\nmodels.a.model='tiny.gguf'\nmodels.b.model='{}.gguf'"
    running = serve(text.format(1024, "tiny"))
    before = running.models()["a"]["workers"]
    config(text.format(512, "future"))
    assert reload(running).returncode == 1
    assert running.models()["a"]["workers"] == before


@pytest.mark.parametrize("pinned", ["false", "true"])
def test_a_key_is_revoked_while_an_untouched_models_file_is_missing(
    serve, config, tmp_path, pinned
):
    gone = write_tiny_model(tmp_path / "gone.gguf")
    text = f"models.a.model = 'tiny.gguf'\nmodels.gone = {{ model='gone.gguf', pinned={pinned} }}"
    running = serve(f"api-key = 'old'\n{text}")
    running.http.headers["x-api-key"] = "old"
    running.http.post("/llamasup/unload?model=gone").raise_for_status()
    gone.unlink()
    config(f"api-key = 'new'\n{text}")
    result = reload(running, "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["failed"] == ["gone"]
    assert status_with(running, "old", "a").status_code == 401
    running.http.headers["x-api-key"] = "new"
    assert running.models()["gone"]["state"] == "failed"
    assert "gone.gguf does not exist" in running.models()["gone"]["last_error"]
    assert reload(running, key="new").returncode == 2  # There is nothing else to apply.
    write_tiny_model(gone)
    assert reload(running, key="new").returncode == 0
    assert status_with(running, "new", "gone").status_code == 200


def test_runs_key_is_revoked_while_its_deleted_model_serves_on(launch, tmp_path):
    model, keys = write_tiny_model(tmp_path / "a.gguf"), tmp_path / "keys"
    keys.write_text("old")
    running = launch(model, "--api-key-file", keys)
    model.unlink()
    keys.write_text("new")
    assert reload(running).returncode == 0
    assert [status_with(running, key, "a").status_code for key in ("old", "new")] == [401, 200]


def test_adapter_scales_that_are_set_during_a_reload_are_kept(serve, config, held, tmp_path, pool):
    write_tiny_adapter(tmp_path / "lora.gguf")
    text = f"[models.a]\nmodel = 'tiny.gguf'\nlora = 'lora.gguf'\nserver = '{held}'\npinned = true"
    running = serve(text)
    (tmp_path / "hold").touch()
    config(f"{text}\nctx-size = 512")
    reloading = pool.submit(running.http.post, "/llamasup/reload")
    until(lambda: len(workers(running.process.pid)) == 2)
    running.http.post("/lora-adapters", json=[{"id": 0, "scale": 0.25}]).raise_for_status()
    (tmp_path / "hold").unlink()
    assert reloading.result().json()["restarted"] == ["a"]
    assert running.http.get("/lora-adapters").json()[0]["scale"] == 0.25


def test_a_key_is_revoked_although_an_untouched_models_new_file_cannot_load(
    serve, config, tmp_path
):
    text = "models.a = { model = 'tiny.gguf', pinned = true }"
    running = serve(f"api-key = 'old'\n{text}")
    write_tiny_model(tmp_path / "new", architecture="future").replace(tmp_path / "tiny.gguf")
    assert reload(running).returncode == 1
    config(f"api-key = 'new'\n{text}")
    assert reload(running).stdout.startswith("Settings: api-key\nFailed: a\n")
    assert [status_with(running, key, "a").status_code for key in ("old", "new")] == [401, 200]
