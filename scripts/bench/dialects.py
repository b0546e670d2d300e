"""What it costs to read and write each API, and to resume a stream."""

import contextlib
import itertools
import json
import time
from typing import Any

from bench import wire
from bench.fronts import Bench, Front, one_token
from bench.scale import watching_health
from bench.tables import Table, interleaved

TOKENS, RESUMED_TOKENS = 1500, 3000
# At four characters a token, a conversation of 100,000 tokens.
TURNS, TOOLS, RESULT = 200, 60, 'def f():\n    return "a"\n' * 70
PATHS = {
    "chat": "/v1/chat/completions",
    "Responses": "/v1/responses",
    "Messages": "/v1/messages",
    "Ollama": "/api/chat",
}
Json = dict[str, Any]


def dialects(bench: Bench) -> Table:
    """Each API, on the tiny model"""

    def measure(name: str) -> dict[str, float]:
        ours, routers = _cpu_a_token(front, name), _cpu_a_token(router, "chat")
        long = wire.request(PATHS[name], _agents_turn(name))
        # The tiny model's context is too short for it, which is found once it has been decoded.
        with watching_health(front.port) as slowest, contextlib.suppress(ConnectionError):
            wire.ask_each(front.port, [long])
        return {
            "Our CPU a token, µs": ours * 1e6,
            "The same, of the router's on chat": ours / routers,
            "The slowest /health beside 100,000 tokens and 60 tools, ms": slowest[0] * 1e3,
            "A crash after 3,000 tokens: the pause, ms": _pause(front, name) * 1e3,
            "A crash, and a prompt of 3,000 tokens, ms": _restart_and_prompt(front) * 1e3,
        }

    models = {"a": bench.tiny, "b": bench.tiny}
    options: Json = {"parallel": 1, "keep-cache": 0}
    with bench.serve(models, **options) as front, bench.router(models) as router:
        for one in (front, router):
            wire.until_answered(one.port, one_token())
        return interleaved({name: name for name in PATHS}, bench.rounds, measure)


def _stream(name: str, tokens: int) -> bytes:
    messages = [{"role": "user", "content": "Write a long story."}]
    body: Json = {
        "model": "a",
        "stream": True,
        "input" if name == "Responses" else "messages": messages,
    }
    if name == "Ollama":
        return wire.request(PATHS[name], body | {"options": {"num_predict": tokens}})
    return wire.request(PATHS[name], body | {"max_tokens": tokens})


def _cpu_a_token(front: Front, name: str) -> float:
    before = front.cpu_seconds()
    wire.ask_each(front.port, [_stream(name, TOKENS)])
    return (front.cpu_seconds() - before) / TOKENS


def _pause(front: Front, name: str) -> float:
    with contextlib.closing(wire.Connection(front.port)) as connection:
        connection.send(_stream(name, RESUMED_TOKENS + 500))
        worker, events = front.worker(), 0
        while events < RESUMED_TOKENS and not connection.read():
            events += connection.body.count(b"}\n")
            connection.body.clear()
        worker.kill()
        times = [time.perf_counter()]
        while not connection.read():
            times.append(time.perf_counter())
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def _restart_and_prompt(front: Front) -> float:
    front.worker().kill()
    body = {"model": "a", "prompt": "a" * RESUMED_TOKENS, "max_tokens": 1}
    return wire.ask_each(front.port, [wire.request("/v1/completions", body)])[0]


def _agents_turn(name: str) -> Json:
    properties = {
        f"p{number}": {"type": "string", "description": "Text. " * 9} for number in range(8)
    }
    schema = {"type": "object", "properties": properties}
    tool = {"description": "What it does. " * 30, "parameters": schema}
    tools: list[Json] = [tool | {"name": f"tool{number}"} for number in range(TOOLS)]
    turns = [one for number in range(TURNS) for one in _round_trip(name, f"call{number}")]
    if name == "Responses":
        return {
            "model": "a",
            "input": turns,
            "tools": [one | {"type": "function"} for one in tools],
        }
    if name == "Messages":
        for one in tools:
            one["input_schema"] = one.pop("parameters")
    else:
        tools = [{"type": "function", "function": one} for one in tools]
    return {"model": "a", "messages": turns, "tools": tools}


def _round_trip(name: str, call_id: str) -> list[Json]:
    arguments = {"p0": "src/file.py"}
    call = {"name": "tool0", "arguments": arguments if name == "Ollama" else json.dumps(arguments)}
    if name == "Responses":
        return [
            {"type": "function_call", "call_id": call_id, **call},
            {"type": "function_call_output", "call_id": call_id, "output": RESULT},
        ]
    if name == "Messages":
        use = {"type": "tool_use", "id": call_id, "name": "tool0", "input": arguments}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": RESULT}
        return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    calls = [{"id": call_id, "type": "function", "function": call}]
    return [
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "content": RESULT},
    ]
