"""The timings of a resumed answer are those of all its tokens."""

import json
import re

import httpx
import pytest

from running import CHAT, bare_server, chat

HOUR_MS = 3_600_000


def events_of(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def test_the_server_adds_the_time_of_resumed_tokens(server, tiny):
    body = {"prompt": "a", "n_predict": 11, "stream": True, "resume_tokens": [100] * 8}
    headers = {"x-resume-tokens": "8", "x-resume-micros": str(HOUR_MS * 1000)}
    with bare_server(server, "-m", tiny) as (url, _):
        reply = httpx.post(f"{url}/completion", json=body, headers=headers, trust_env=False)
    *_, last = events_of(reply.iter_lines())
    timings = last["timings"]
    assert (timings["prompt_n"], timings["predicted_n"]) == (2, 11)
    assert timings["predicted_ms"] == pytest.approx(HOUR_MS, rel=0.1)
    assert timings["predicted_per_token_ms"] == pytest.approx(timings["predicted_ms"] / 10)
    *_, announced = re.findall(r"^: micros (\d+)$", reply.text, re.MULTILINE)
    assert int(announced) / 1000 == pytest.approx(timings["predicted_ms"], abs=0.001)


def test_an_answers_time_goes_on_over_two_crashes_and_into_its_record(
    launch, tiny, faulty, tmp_path
):
    (tmp_path / "fault").write_text("cuts")
    (tmp_path / "cuts").write_text("100 : tokens\n" * 2)
    running = launch(tiny, "--server", faulty)
    reply = running.http.post(CHAT, json=chat(210, stream=True, timings_per_token=True))
    events = events_of(reply.iter_lines())
    times = [event["timings"]["predicted_ms"] for event in events if "timings" in event]
    assert len(times) >= 210 and times == sorted(times)
    (record,) = running.http.get("/llamasup/requests").json()["requests"]
    assert (record["resumes"], record["output_tokens"]) == (2, 210)
    assert record["generating_seconds"] == pytest.approx(times[-1] / 1000, abs=0.001)
