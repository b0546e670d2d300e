"""A turn that is not saved yet survives the loss of its place in the worker."""

import random

import httpx
import pytest

from running import bare_server

TOKENS = 1000  # They take 1 MiB.


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(("--cache-ram", 2), id="a full cache"),
        pytest.param(("--cache-ram", 2, "-np", 1), id="a full cache and one slot"),
        pytest.param(("--cache-ram", 1), id="a cache that is too small"),
        pytest.param(("--cache-ram", 0, "-np", 1), id="no cache"),
        pytest.param(("--cache-ram", 0, "-c", 2560), id="a full context"),
    ],
)
@pytest.mark.parametrize("owners", [1, 8])
def test_no_turn_is_lost_for_lack_of_room(server, tiny, tmp_path, words, owners):
    (folder := tmp_path / "prompts" / "model").mkdir(parents=True)
    (folder / "limit").write_text(str(1 << 30))
    with (
        bare_server(server, "-m", tiny, "--prompt-store", folder, *words) as (url, _),
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):

        def cached(number):
            prompt = "".join(random.Random(number).choices("abcdefghij", k=TOKENS + 100))
            body, owner = {"prompt": prompt, "n_predict": 1}, str(number % owners)
            reply = http.post("/completion", json=body, headers={"x-prompt-owner": owner})
            return reply.json()["timings"]["cache_n"] >= TOKENS

        assert not any([cached(number) for number in range(8)])  # noqa: C419
        assert [cached(number) for number in range(8)] == [True] * 8


def test_room_is_made_only_in_folders_of_saved_prompts(server, tiny, tmp_path):
    names = ("own", "models", f"v2-{'0' * 32}")
    for name in names:
        (tmp_path / name).mkdir()
        (tmp_path / name / "old.bin").write_bytes(bytes(1 << 20))
    (tmp_path / "own" / "limit").write_text(str(3 << 19))
    with bare_server(server, "-m", tiny, "--prompt-store", tmp_path / "own") as (url, _):
        for path, body in (("completion", {"prompt": "a" * TOKENS}), ("prompt-store", {})):
            httpx.post(f"{url}/{path}", json=body | {"n_predict": 1}, trust_env=False)
    assert [(tmp_path / name / "old.bin").exists() for name in names] == [False, True, False]
