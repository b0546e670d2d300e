"""`llamasup launch`. The real agents and their server share a network of loopback alone."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from prerequisites import require
from ray_cluster import without_a_network
from real_agents import NO_CALLS_HOME, path_with
from running import LLAMASUP, Running, llamasup

KEY = "sk-0123456789abcdef"
MODEL, CONTEXT = "org/brief:1", 20480
# The model says its favourite word once, and ends.
CONFIG = f"""
control-socket = "control.sock"
[models.chat]
model = "tiny.gguf"
ctx-size = {CONTEXT}
chat-template-file = "short.jinja"
logit-bias = ["266+5000", "2+1000"]
presence-penalty = 10000
[presets."{MODEL}"]
model = "chat"
[keys.alice]
key = "{KEY}"
models = ["{MODEL}"]
"""
ANSWER = "moon"
ELSEWHERE = "http://127.0.0.1:9"
# Each user has settings that lead to another server. The paths start at the home folder.
OWN_SETTINGS = {
    "claude": {
        ".claude/settings.json": json.dumps(
            {
                "model": "opus",
                "env": {"ANTHROPIC_BASE_URL": ELSEWHERE, "ANTHROPIC_AUTH_TOKEN": "theirs"},
            }
        )
    },
    "codex": {
        ".codex/config.toml": f"""
            model = "theirs"
            model_provider = "theirs"
            model_providers.theirs = {{ name = "theirs", base_url = "{ELSEWHERE}" }}
            check_for_update_on_startup = false
            analytics.enabled = false
            """
    },
    "opencode": {
        ".config/opencode/opencode.json": json.dumps(
            {"$schema": "https://opencode.ai/config.json", "model": "openai/gpt-5"}
        )
    },
    "aider": {
        ".aider.conf.yml": "model: gpt-4o\nweak-model: gpt-4o\n",
        ".env": f"OPENAI_API_KEY=theirs\nOPENAI_API_BASE={ELSEWHERE}\n",
    },
}
ONE_QUESTION = {
    "claude": ("-p", "Hello", "--output-format", "json"),
    "codex": ("exec", "--skip-git-repo-check", "Hello"),
    "opencode": ("run", "Hello"),
    "aider": ("--no-git", "--no-show-release-notes", "--message", "Hello"),
}


@pytest.fixture(scope="module")
def isolated(tiny, templates, tmp_path_factory):
    is_possible = shutil.which("nsenter") and not subprocess.call(without_a_network("true"))
    require(is_possible, "network namespaces and iproute2")
    folder = tmp_path_factory.mktemp("agents")
    shutil.copy(tiny, folder)
    # Each byte is a token for this model, so the template cuts what the agents send.
    template = (templates / "Qwen-Qwen2.5-7B-Instruct.jinja").read_text()
    template = template.replace("tool | tojson", "tool.function.name")
    for text in ("messages[0]['content']", "+ message.content"):
        template = template.replace(text, f"{text}[-200:]")
    (folder / "short.jinja").write_text(template)
    (folder / "llamasup.toml").write_text(CONFIG)
    running = Running(
        [folder], folder / "serve", verb="serve", command=without_a_network(*LLAMASUP)
    )
    with contextlib.closing(running):
        yield running.ready(), folder / "control.sock"


@pytest.fixture(params=ONE_QUESTION)
def agent(request):
    """Its name and its PATH. A fixture's time does not count against the test's."""
    return request.param, path_with(request.param)


def test_an_agent_gets_its_answer_and_its_settings_stay(agent, isolated, tmp_path):
    (name, path), (running, control) = agent, isolated
    for file, text in OWN_SETTINGS[name].items():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(text)
    before = len(requests(control))
    as_user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
    inside = ["nsenter", "--net", *as_user, "--target", str(running.process.pid)]
    variables = {"PATH": path, "HOME": str(tmp_path), "LLAMA_API_KEY": KEY, "HTTP_PROXY": ELSEWHERE}
    variables["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    result = subprocess.run(
        [*inside, *LLAMASUP, "launch", name, "--url", running.url, "--", *ONE_QUESTION[name]],
        env=variables | NO_CALLS_HOME,
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, ANSWER in result.stdout) == (0, True), result.stdout + result.stderr
    seen = {(one["key"], one["preset"], one["status"]) for one in requests(control)[before:]}
    assert seen == {("alice", MODEL, 200)}
    assert {file: (tmp_path / file).read_text() for file in OWN_SETTINGS[name]} == OWN_SETTINGS[
        name
    ]
    if name == "claude":
        assert json.loads(result.stdout)["modelUsage"][MODEL]["contextWindow"] == CONTEXT


def requests(control):
    lines = llamasup("requests", "--json", "--url", control).stdout.splitlines()
    return list(map(json.loads, lines))


@pytest.fixture
def told(tmp_path):
    """Launch a stand-in that prints its arguments and variables, which no real agent shows."""
    for name in ONE_QUESTION:
        (tmp_path / name).write_text(
            f"#!{sys.executable}\nimport json, os, sys\n"
            "print(json.dumps([sys.argv[1:], dict(os.environ)]))\nsys.exit(7)\n"
        )
        (tmp_path / name).chmod(0o755)

    def run(running, *words, **variables):
        places = {"PATH": str(tmp_path), "LLAMASUP_HOME": str(tmp_path)}
        return llamasup("launch", *words, LLAMASUP_URL=f"{running.url}/v1", **places | variables)

    return run


def test_the_key_is_on_no_command_line_and_the_users_words_pass(launch, tiny, told):
    running = launch(tiny, "--api-key", KEY, "-c", 4096, "--parallel", 2)
    own = ["--url", "$(a b)", "--", "-h"]
    for name in ONE_QUESTION:
        result = told(running, name, "--api-key", KEY, "--", *own)
        arguments, variables = json.loads(result.stdout)
        assert (result.returncode, arguments[-len(own) :]) == (7, own)
        assert KEY not in str(arguments)
        assert KEY in variables.values()
        assert "tiny has 2048 tokens of context" in result.stderr
        assert ("takes no tools" in result.stderr) == (name != "aider")


def test_a_template_that_codex_cannot_use_is_named(launch, tiny, templates, told):
    running = launch(tiny, "--chat-template-file", templates / "Qwen3.5-4B.jinja", "-c", "32k")
    assert "warning" not in told(running, "opencode").stderr
    body = {"input": [{"role": one, "content": "a"} for one in ("developer", "developer", "user")]}
    is_refused = running.http.post("/v1/responses", json=body | {"max_output_tokens": 1}).is_error
    assert ("second system message" in told(running, "codex").stderr) == is_refused


def test_each_model_has_its_own_context_by_any_of_its_names(serve, told):
    running = serve('defaults.model = "tiny.gguf"\nmodels = { a = { c = 4096 }, b = { c = 1024 } }')
    running.http.post("/tokenize", json={"model": "a", "content": ""})
    assert "with 1024 tokens" in told(running, "aider", "b:latest").stderr


def test_what_cannot_be_launched_says_why(serve, told, tmp_path):
    running = serve(
        """
        defaults.model = "tiny.gguf"
        models = { a = {}, b = {}, vectors = { embedding = true } }
        """
    )
    for words, variables, message in [
        (["codex"], {}, "one of a, b."),
        (["codex", "c"], {}, "There is no model 'c'"),
        (["codex", "--model", "a"], {}, "AGENT [MODEL] --"),
        (["codex", "vectors"], {}, "needs to chat"),
        (["codex", "a", "--url", "control.sock"], {}, "No agent can use a socket"),
        (["codex", "a"], {"PATH": str(tmp_path / "none")}, "npm install -g @openai/codex"),
    ]:
        result = told(running, *words, **variables)
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr
