import os
import pty
import re
import signal
import subprocess

from running import LLAMASUP, llamasup, until


def test_each_line_gets_an_answer_and_its_speed(served):
    result = llamasup("chat", "--url", served.url, "--max-tokens", 5, stdin="Hello\n\nAgain\n")
    assert [len(line.split()) for line in result.stdout.splitlines()] == [5, 5]
    assert len(re.findall(r"\[5 tokens, [\d.]+ tokens/s", result.stderr)) == 2
    assert max(slot.get("n_prompt_tokens", 0) for slot in served.http.get("/slots").json()) > 100


def test_a_prompt_and_the_piped_input_get_one_answer(served):
    words = ("chat", "any", "Sum this up:", "--url", served.url, "--max-tokens", 5)
    sizes = []
    for piped in ("", "one\ntwo\n"):
        result = llamasup(*words, stdin=piped)
        assert [len(line.split()) for line in result.stdout.splitlines()] == [5]
        records = llamasup("requests", "--url", served.url, "--json").stdout
        sizes.append(int(re.findall(r'"input_tokens": ?(\d+)', records)[-1]))
    assert sizes[1] > sizes[0]


def test_no_server_is_an_error():
    result = llamasup("chat", "--url", "/no/such.sock", stdin="Hello\n")
    assert (result.returncode, "Start the server" in result.stderr) == (1, True)


def test_ctrl_c_stops_the_answer_and_not_the_chat(served, tmp_path):
    keyboard, terminal = pty.openpty()
    screen = tmp_path / "screen"
    with (
        screen.open("w") as out,
        subprocess.Popen(
            [*LLAMASUP, "chat", "--url", served.url, "--max-tokens", "1000000"],
            stdin=terminal,
            stdout=out,
            stderr=out,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        os.write(keyboard, b"Hello\n")
        until(served.busy_slots)
        process.send_signal(signal.SIGINT)
        until(lambda: "[stopped" in screen.read_text() and not served.busy_slots())
        os.write(keyboard, b"/exit\n")
    assert process.returncode == 0
    os.close(keyboard)
    os.close(terminal)
