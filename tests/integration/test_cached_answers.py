"""An answer from a cache is the answer without one, whatever came before it."""

import contextlib
import random
from dataclasses import replace

import httpx
import pytest

from running import bare_server
from shaped_model import TINY, write_random_model

# With these, another split into batches moves a log probability by under 0.0001.
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 2048)
TOLERANCE = 0.001
WORD = 0  # The other tokens may be parts of characters.
TURNS = 60
LONGEST = 300
# Recurrent layers are slow, and two show as much as six.
SHAPES = {name: replace(one, layers=2) if one.recurs(0) else one for name, one in TINY.items()}


@pytest.fixture
def start(server, tmp_path):
    """Start the bare server on a model of this shape, and return its client."""
    with contextlib.ExitStack() as stack:

        def start(shape, *words):
            if not (model := tmp_path / f"{shape}.gguf").exists():
                write_random_model(model, SHAPES[shape])
            url, _ = stack.enter_context(bare_server(server, "-m", model, *EXACT, *words))
            return stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))

        yield start


@pytest.fixture
def store(tmp_path):
    (folder := tmp_path / "prompts" / "model").mkdir(parents=True)
    (folder / "limit").write_text(str(1 << 30))
    return folder


def ask(http, prompt, tokens=1, **more):
    """Return the cached tokens, and the likeliest log probabilities at each token of the answer."""
    body = {"prompt": prompt, "n_predict": tokens, "n_probs": 5, "logit_bias": [[WORD, 100]]}
    reply = http.post("/completion", json=body | more).raise_for_status().json()
    steps = reply["completion_probabilities"]
    return reply["timings"]["cache_n"], [
        one["logprob"] for at in steps for one in at["top_logprobs"]
    ]


def some_tokens(chance, count):
    return [chance.randrange(3, 300) for _ in range(count)]


def history(chance):
    """Yield the turns of three conversations, which repeat, go on, go back and branch off."""
    turns = [(some_tokens(chance, chance.randint(40, 150)), 1) for _ in range(3)]
    for _ in range(TURNS):
        number = chance.randrange(len(turns))
        prompt, answered = turns[number] if chance.random() < 0.9 else chance.choice(turns)
        back = chance.choice((0, 0, 0, 1, 3, 4, 5, 6, chance.randrange(len(prompt))))
        if chance.random() < 0.3:
            prompt, back = prompt + [WORD] * answered, 0
        kept = prompt[: min(max(len(prompt) - back, 1), LONGEST)]
        added = some_tokens(chance, chance.choice((0, 0, 0, 1, 2, 5, 40, 80)))
        turns[number] = kept + added, chance.choice((1, 2, 8, 30))
        yield turns[number]


def test_two_prompts_in_turns_keep_their_answers(start):
    http = start("sliding-window")
    prompts = [some_tokens(random.Random(seed), 100) for seed in range(2)]
    cold = [ask(http, prompt, 8)[1] for prompt in prompts]
    for _ in range(5):
        for prompt, expected in zip(prompts, cold, strict=True):
            assert ask(http, prompt, 8) == (96, pytest.approx(expected, abs=TOLERANCE))


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        *((shape, ()) for shape in TINY),
        ("sliding-window", ("-np", 2, "-ub", 16)),
        ("sliding-window", ("-np", 1, "--swa-full")),
    ],
)
def test_no_history_changes_an_answer(start, shape, words):
    compare(start(shape, *words), start(shape), random.Random(f"{shape} {words}"))


@pytest.mark.parametrize("shape", TINY)
def test_no_history_changes_an_answer_from_a_file(start, store, shape):
    http = start(shape, "-np", 1, "--cache-ram", 0, "--prompt-store", store)
    compare(http, start(shape), random.Random(shape))
    assert list(store.glob("*.bin"))


def compare(http, reference, chance):
    reused = asked = 0
    for turn, (prompt, tokens) in enumerate(history(chance)):
        cached, chances = ask(http, prompt, tokens)
        _, expected = ask(reference, prompt, tokens, cache_prompt=False)
        assert chances == pytest.approx(expected, abs=TOLERANCE), f"in turn {turn}"
        reused, asked = reused + cached, asked + len(prompt)
    assert reused > asked / 4


@pytest.mark.parametrize(
    ("shape", "length", "is_sound"),
    [*((shape, 300, shape != "sliding-window") for shape in TINY), ("sliding-window", 60, True)],
)
def test_an_earlier_releases_file_is_used_unless_its_window_may_have_drifted(
    start, store, shape, length, is_sound
):
    prompt, words = some_tokens(random.Random(0), length), ("--prompt-store", store)
    _, expected = ask(first := start(shape, *words), prompt)
    first.post("/prompt-store", json={}).raise_for_status()
    assert ask(start(shape, *words), prompt)[0] >= length - 4
    (file,) = store.glob("*.bin")
    file.write_bytes(b"lsstore2" + file.read_bytes()[8:])  # It marked every file so.
    cached, chances = ask(start(shape, *words), prompt)
    assert (cached > 0, file.exists()) == (is_sound, is_sound)
    assert chances == pytest.approx(expected, abs=TOLERANCE)
