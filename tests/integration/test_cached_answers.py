"""An answer from a cache is the answer without one, whatever came before it."""

import contextlib
import itertools
import random
from dataclasses import replace

import httpx
import pytest

from running import bare_server
from shaped_model import TINY, write_random_model

EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 4096)
TOLERANCE = 0.005  # Another split into batches moves a log probability by up to 0.002.
WORD = 0  # The other tokens may be parts of characters.
TURNS = 60
LONGEST = 300
SHAPES = {
    "dense": TINY["dense"],
    "sliding-window": replace(TINY["sliding-window"], window=16),  # Each of its tokens matters.
    "wide-window": TINY["sliding-window"],
    "recurrent": replace(TINY["recurrent"], layers=2),  # These layers are slow.
    "hybrid": replace(TINY["hybrid"], layers=2),
}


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


def ask_all(http, prompts, tokens, **more):
    """Return each answer's cached tokens, and the likeliest log probabilities at its tokens."""
    body = {"prompt": prompts, "n_predict": tokens, "n_probs": 5, "logit_bias": [[WORD, 100]]}
    response = http.post("/completion", json=body | more)
    assert response.is_success, response.text
    replies = response.json()
    replies = replies if isinstance(replies, list) else [replies]
    return [(reply["timings"]["cache_n"], chances_of(reply)) for reply in replies]


def chances_of(reply):
    steps = reply["completion_probabilities"]
    return [one["logprob"] for step in steps for one in step["top_logprobs"]]


def ask(http, prompt, tokens=1, **more):
    return ask_all(http, [prompt], tokens, **more)[-1]


def some_tokens(chance, count):
    return [chance.randrange(3, 300) for _ in range(count)]


def history(chance):
    """Yield the turns of three conversations, which repeat, go on, go back and branch off.

    Each has its prompt, the length of its answer and its number of choices.
    """
    turns = [(some_tokens(chance, chance.randint(40, 150)), 1) for _ in range(3)]
    for _ in range(TURNS):
        number = chance.randrange(len(turns))
        prompt, answered = turns[number] if chance.random() < 0.9 else chance.choice(turns)
        back = chance.choice((0, 0, 0, 1, 3, 4, 5, 6, chance.randrange(len(prompt))))
        if chance.random() < 0.3:
            prompt, back = prompt + [WORD] * answered, 0
        kept = prompt[: min(max(len(prompt) - back, 1), LONGEST)]
        added = some_tokens(chance, chance.choice((0, 0, 0, 1, 2, 5, 40, 80, 250)))
        turns[number] = kept + added, chance.choice((1, 2, 8, 30))
        yield *turns[number], 2 if chance.random() < 0.1 else 1


def converse(http, seed):
    turns = history(random.Random(seed))
    return [(prompt, tokens, *ask(http, prompt, tokens, n=n)) for prompt, tokens, n in turns]


def converse_together(http):
    """A list of prompts runs side by side, and in the same batches each time."""
    turns, histories = [], [history(random.Random(seed)) for seed in range(6)]
    for together in itertools.islice(zip(*histories, strict=True), TURNS // 3):
        prompts, tokens = [one[0] for one in together], together[0][1]
        answers = zip(prompts, ask_all(http, prompts, tokens), strict=True)
        turns += [(prompt, tokens, *answer) for prompt, answer in answers]
    return turns


def compare(turns, reference):
    reused = asked = 0
    for number, (prompt, tokens, cached, chances) in enumerate(turns):
        _, expected = ask(reference, prompt, tokens, cache_prompt=False)
        assert chances == pytest.approx(expected, abs=TOLERANCE), f"in turn {number}"
        reused, asked = reused + cached, asked + len(prompt)
    assert reused > asked / 4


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
        ("sliding-window", ("-ub", 16)),
        ("sliding-window", ("-np", 2, "-ub", 16)),
        ("sliding-window", ("-np", 2, "--swa-full")),
    ],
)
def test_no_history_changes_an_answer(start, shape, words):
    compare(converse(start(shape, *words), f"{shape} {words}"), start(shape))


@pytest.mark.parametrize("shape", TINY)
def test_no_history_changes_an_answer_from_a_file(start, store, shape):
    http = start(shape, "-np", 2, "--cache-ram", 0, "--prompt-store", store)
    compare(converse(http, shape), start(shape))
    assert list(store.glob("*.bin"))


@pytest.mark.parametrize("slots", [(), ("-np", 4)])
@pytest.mark.parametrize("shape", ["wide-window", "hybrid"])
def test_no_neighbour_changes_an_answer(start, shape, slots):
    compare(converse_together(start(shape, "-ub", 16, *slots)), start(shape))


def test_no_rejected_draft_changes_an_answer(start, tmp_path):
    draft = write_random_model(tmp_path / "draft.gguf", replace(TINY["dense"], layers=1))
    http = start("sliding-window", "-ub", 32, "-md", draft, "--spec-type", "draft-simple")
    compare(converse_together(http), start("sliding-window"))


def test_several_choices_follow_a_long_prompt(start):
    http, prompt = start("sliding-window"), some_tokens(random.Random(0), 1500)
    choices = [chances for _, chances in ask_all(http, [prompt], 30, n=3)]
    _, expected = ask(http, prompt, 30, cache_prompt=False)
    assert choices == [pytest.approx(expected, abs=TOLERANCE)] * 3


def test_a_further_choice_leaves_nothing_in_its_slot(start):
    http = start("dense", "-np", 2)
    first, second = (some_tokens(random.Random(seed), 100) for seed in range(2))
    _, expected = ask(http, first)
    ask(http, second, n=2)
    assert ask(http, first) == (99, pytest.approx(expected, abs=TOLERANCE))


@pytest.mark.parametrize(
    ("shape", "length", "is_sound"),
    [*((shape, 300, shape != "sliding-window") for shape in TINY), ("wide-window", 60, True)],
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
