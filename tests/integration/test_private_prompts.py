"""Nothing of a key's prompts is reused for another, unless both are in one cache group."""

import random

import httpx
import pytest

from other_servers import older_server
from running import bare_server, llamasup, until

TOKENS = 300
KEYS = """
keys.alice = { key = 'alice', admin = true }
keys.bob = { key = 'bob' }
keys.carol = { key = 'carol', cache-group = 'alice' }
keys.dave = { key = 'dave', cache-group = 'alice' }
"""
MODEL = "[models.a]\nmodel = 'tiny.gguf'\nctx-size = 8192\n"


@pytest.fixture(autouse=True)
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMASUP_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "cache" / "prompts"


@pytest.fixture(params=["pin", "b6191", "b9222"])
def any_server(request, server):
    """The first stock build has no RAM cache, and the second has one."""
    return server if request.param == "pin" else older_server(request.param)


def text(seed):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=TOKENS))


def ask(http, key, prompt, **fields):
    """The key is the owner too, for a bare server."""
    body, headers = {"prompt": prompt, "n_predict": 1}, {"x-api-key": key, "x-prompt-owner": key}
    reply = http.post("/completion", json=body | fields, headers=headers).raise_for_status().json()
    return reply[0] if isinstance(reply, list) else reply


def cached(http, key, prompt, **fields):
    reply = ask(http, key, prompt, **fields)
    return reply["tokens_evaluated"] - reply["timings"]["prompt_n"]


def post(running, path):
    running.http.post(path, json={}, headers={"x-api-key": "alice"}).raise_for_status()


@pytest.mark.parametrize("words", [(), ("-np", 1), ("-np", 2), ("-np", 2, "--no-cache-idle-slots")])
@pytest.mark.parametrize("fields", [{}, {"id_slot": 0}, {"n_cache_reuse": 8}])
def test_the_server_reuses_a_prompt_only_for_its_owner(server, tiny, words, fields):
    with (
        bare_server(server, "-m", tiny, "-c", 4096, *words) as (url, _),
        httpx.Client(base_url=url, trust_env=False) as http,
    ):
        prompts = {"alice": text(1), "bob": text(1), "carol": text(1)[20:], "dave": text(1) + "a"}
        for least, most in ((0, 0), (TOKENS - 20, TOKENS + 1)):
            for owner, prompt in prompts.items():
                assert least <= cached(http, owner, prompt, **fields) <= most, owner


def test_the_choice_of_a_slot_betrays_no_prompt(server, tiny):
    def slot_of_bob(guess):
        with (
            bare_server(server, "-m", tiny, "-np", 3, "-c", 4096) as (url, _),
            httpx.Client(base_url=url, trust_env=False) as http,
        ):
            ask(http, "alice", text(1))
            return ask(http, "bob", guess)["id_slot"]

    assert slot_of_bob(text(1)) == slot_of_bob(text(2))


def test_a_prompt_keeps_its_owner_through_choices_a_shift_and_a_slots_file(server, tiny, tmp_path):
    words = ("-np", 2, "-c", 1024, "--context-shift", "--slot-save-path", tmp_path)
    with (
        bare_server(server, "-m", tiny, *words) as (url, _),
        httpx.Client(base_url=url, trust_env=False) as http,
    ):
        ask(http, "alice", text(1), n=2)
        assert [cached(http, key, text(1), n=2) for key in ("bob", "alice")] == [0, TOKENS]
        assert ask(http, "carol", text(2), n_predict=300, n_keep=-1, id_slot=0)["truncated"]
        http.post("/slots/0?action=save", json={"filename": "a"}).raise_for_status()
        assert [cached(http, key, text(2)) for key in ("bob", "carol")] == [0, TOKENS]
        owner = {"x-prompt-owner": "dave"}
        http.post("/slots/0?action=restore", json={"filename": "a"}, headers=owner)
        assert [cached(http, key, text(2)) for key in ("erin", "dave")] == [0, TOKENS]


def test_only_keys_of_one_group_share(serve, any_server):
    http = serve(f"{KEYS}{MODEL}parallel = 4\nserver = '{any_server}'").http
    keys = ("alice", "bob", "carol", "dave")
    assert [cached(http, key, text(1)) for key in keys] == [0, 0, 0, TOKENS]
    assert [cached(http, key, text(1)) for key in keys] == [TOKENS] * 4


def test_no_order_of_requests_reuses_another_keys_prompt(serve, any_server):
    http, chance = (
        serve(f"{KEYS}{MODEL}parallel = 2\nserver = '{any_server}'").http,
        random.Random(0),
    )
    sent = set()
    for turn in range(90):
        # All keys go through the same prompts, at their own pace.
        key, number = chance.choice(("alice", "bob", "carol")), turn // 6
        kind = chance.choice(("plain", "plain", "slot", "list", "refused"))
        if kind == "refused":
            body = {"prompt": [10**6], "id_slot": chance.randrange(2)}
            assert http.post("/completion", json=body, headers={"x-api-key": key}).is_error
            continue
        prompt = [text(number), text(number)] if kind == "list" else text(number)
        fields = {"id_slot": chance.randrange(4)} if kind == "slot" else {}
        assert cached(http, key, prompt, cache_prompt=True, **fields) < 10 or (key, number) in sent
        sent.add((key, number))


def test_keys_without_a_name_share_nothing(launch, tiny, any_server):
    http = launch(tiny, "--api-key", "one,two", "-np", 2, "-c", 4096, "--server", any_server).http
    assert [cached(http, key, text(1)) for key in ("one", "two") * 2] == [0, 0, TOKENS, TOKENS]


def test_a_key_that_a_reload_brings_gets_nothing_of_earlier_ones(serve, config, any_server):
    model = f"{MODEL}parallel = 2\nserver = '{any_server}'"
    running = serve(f"keys.alice = {{ key = 'alice', admin = true }}\n{model}")
    assert [cached(running.http, "alice", text(1)) for _ in range(2)] == [0, TOKENS]
    config(KEYS + model)
    post(running, "/llamasup/reload")
    assert [cached(running.http, "bob", text(1)) for _ in range(2)] == [0, TOKENS]
    config(f"keys.erin = {{ key = 'erin', admin = true }}\n{model}")
    post(running, "/llamasup/reload")
    assert cached(running.http, "erin", text(1)) == 0


def test_what_is_saved_is_restored_only_for_its_key_or_group(serve, any_server):
    running = serve(f"{KEYS}{MODEL}parallel = 4\nkeep-cache = '1G'\nserver = '{any_server}'")
    ask(running.http, "alice", text(1))
    ask(running.http, "carol", text(2))
    post(running, "/llamasup/unload")
    asked = (("bob", 1), ("bob", 2), ("alice", 1), ("dave", 2))
    found = [cached(running.http, key, text(number)) for key, number in asked]
    assert [count > 10 for count in found] == [False, False, True, True]


def test_a_slots_file_that_names_no_key_is_not_given_to_a_named_one(serve, disk):
    model = f"{MODEL}parallel = 1\nkeep-cache = '1G'\nserver = '{older_server('b9222')}'"
    first = serve(model)
    ask(first.http, "", text(1))
    until(lambda: list(disk.glob("v1-*/*.bin")))
    first.close()
    http = serve(f"keys.alice = {{ key = 'alice' }}\n{model}").http
    assert [cached(http, "alice", text(1)) for _ in range(2)] == [0, TOKENS]


def test_the_choice_of_a_replica_betrays_no_prompt(serve):
    running = serve(f"{KEYS}{MODEL}parallel = 1\nreplicas = 2\nkeep-cache = 0\ncache-ram = 0")
    # Had bob followed alice's prompt to her replica, he would have taken its only slot.
    assert [cached(running.http, key, text(1)) for key in ("alice", "bob") * 2] == [
        *(0, 0),
        *(TOKENS, TOKENS),
    ]


@pytest.mark.parametrize("value", ["''", "true", "['a']"])
def test_a_cache_group_is_a_name(config, value):
    path = config(f"keys.a = {{ key = 'a', cache-group = {value} }}\n{MODEL}")
    result = llamasup("check", path)
    assert (result.returncode, "cache-group is not a name" in result.stderr) == (2, True)
