"""How long a conversation waits for its next turn after a swap, a crash or a reload."""

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from bench import chat, texts, wire
from bench.contenders import BARE, OURS, Contender
from bench.tables import Table, by_row
from bench.workload import Workload, progress

CONVERSATIONS, TURNS, ANSWER_TOKENS = 4, 3, 16
PAUSE_SECONDS = 2  # an agent's tool runs between two turns
# A front that evaluates the whole conversation again is slow, and gets fewer rounds.
RESTART_ROUNDS, RESTART_SECONDS = 3, 20
AFTER_SWAP = "To the first token after a swap, s"
AFTER_CRASH = "From a crash to the first token, s"
AFTER_RELOAD = "From a reload to the first token, s"


@dataclass(frozen=True)
class Turn:
    seconds: float  # to the first token
    earlier_tokens: int  # of the turn before's prompt
    reused_tokens: int | None  # of those


class Conversation:
    def __init__(self, front: Contender, model: str, opening: list[chat.Message]) -> None:
        self._front, self._model, self._messages = front, model, list(opening)
        self._prompt_tokens = 0

    def take_turn(self, since: float | None = None) -> Turn:
        began, earlier = since or time.perf_counter(), self._prompt_tokens
        request = chat.request(self._model, self._messages, ANSWER_TOKENS)
        answer = chat.ask(self._front.port(self._model), request)
        if answer.prompt_tokens <= earlier:
            raise SystemExit("The front cut the conversation short. Try fewer --tokens.")
        self._prompt_tokens = answer.prompt_tokens
        self._messages.append({"role": "assistant", "content": answer.text})
        self._messages.append(texts.follow_up(len(self._messages)))
        reused = None if answer.cached_tokens is None else min(answer.cached_tokens, earlier)
        return Turn(answer.first_at - began, earlier, reused)


def agents(workload: Workload) -> Table:
    """Agents on two models, with room for one"""
    openings = [workload.opening(seed, workload.tokens) for seed in range(CONVERSATIONS)]
    columns = {}
    for name, start in workload.contenders({"a": workload.bench.real, "b": workload.twin}).items():
        with start as front:
            talks = [Conversation(front, "ab"[n % 2], one) for n, one in enumerate(openings)]
            turns = []
            for talk in talks * TURNS:
                turns.append(talk.take_turn())
                progress(f"{name}, turn {len(turns)}: {turns[-1].seconds:.2f} s")
        first, later = turns[:CONVERSATIONS], turns[CONVERSATIONS:]
        columns[name] = {
            "Earlier prompt tokens": [float(turn.earlier_tokens) for turn in later],
            "Reused of those, %": _reused(later),
            "To the first token of a first turn, s": [turn.seconds for turn in first],
            AFTER_SWAP: [turn.seconds for turn in later],
        }
    table = by_row(columns)
    table["The same, % of the best peer's"] = _ours(table[AFTER_SWAP], columns.keys() - {OURS})
    return table


def restarts(workload: Workload) -> Table:
    """The first turn after a crash or a reload"""
    opening, columns = workload.opening(0, workload.tokens), {}
    rounds = min(workload.bench.rounds, RESTART_ROUNDS)
    for name, start in workload.contenders({"a": workload.bench.real}).items():
        progress(f"{name}, the first turn")
        with start as front:
            columns[name] = _restarts(name, front, Conversation(front, "a", opening), rounds)
    table = by_row(columns)
    table["A crash, % of the bare server's time"] = _ours(table[AFTER_CRASH], [BARE])
    table["A reload, % of the bare server's time"] = _ours(table[AFTER_RELOAD], [BARE])
    return table


def _restarts(
    name: str, front: Contender, talk: Conversation, rounds: int
) -> dict[str, list[float]]:
    talk.take_turn()
    rows: dict[str, list[float]] = defaultdict(list)
    deadline = time.monotonic() + RESTART_SECONDS
    for number in range(1, rounds + 1):
        events = [(AFTER_CRASH, "Reused after a crash, %", front.crash)]
        if front.reload:
            reload = functools.partial(front.reload, number / 10)
            events.append((AFTER_RELOAD, "Reused after a reload, %", reload))
        for time_row, reuse_row, event in events:
            turn = _turn_after(event, talk)
            progress(f"{name}. {time_row}: {turn.seconds:.2f}")
            rows[time_row].append(turn.seconds)
            rows[reuse_row] += _reused([turn])
        if time.monotonic() > deadline:
            break
    return rows


def _turn_after(event: Callable[[], None], talk: Conversation) -> Turn:
    """The clock starts at the event, and the client asks again if a dying worker fails it."""
    time.sleep(PAUSE_SECONDS)
    began = time.perf_counter()
    event()
    return wire.retried(lambda: talk.take_turn(since=began))


def _reused(turns: list[Turn]) -> list[float]:
    counts = [turn.reused_tokens for turn in turns if turn.reused_tokens is not None]
    return [100 * sum(counts) / sum(turn.earlier_tokens for turn in turns)] if counts else []


def _ours(seconds: dict[str, list[float]], peers: Collection[str]) -> dict[str, list[float]]:
    """Our median, in percent of the least median among those peers."""
    best = min(statistics.median(seconds[name]) for name in peers)
    return {name: [] for name in seconds} | {OURS: [100 * statistics.median(seconds[OURS]) / best]}
