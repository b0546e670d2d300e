"""Upstream's chat page: its build, its files, and chats in a real browser."""

import json
import re

import httpx
import pytest
from playwright.sync_api import expect

from llamasup.binary.chat_page import build_chat_page
from llamasup.binary.pin import load_pin
from llamasup.proxy.relay.attempts import COMPLETED
from running import CHAT, PATIENCE, free_port, llamasup, until

ONE_MODEL = 'models.alpha.model = "tiny.gguf"'
TEAM = """
    keys.boss = { key = "boss", admin = true }
    keys.guest = { key = "guest", models = ["alpha", "beta"] }
    defaults.model = "tiny.gguf"
    models.alpha = {}
    models.beta.n-predict = 7
    models.gamma = {}
"""


@pytest.fixture(scope="module", autouse=True)
def built():
    """The page, built into the user's cache the first time."""
    return build_chat_page(load_pin(), print)


@pytest.fixture
def page(browser):
    complaints, page = [], browser.new_page()

    def check_address(request):
        if not request.url.startswith(("http://127.0.0.1:", "data:", "blob:")):
            complaints.append(request.url)

    page.on("pageerror", complaints.append)
    page.on("request", check_address)
    yield page
    page.close()
    assert complaints == []


def sign_in(page, key):
    page.get_by_role("button", name="Enter API Key").click()
    page.get_by_label("API Key").fill(key)
    page.keyboard.press("Enter")


def ask(page, tokens, turn=1):
    page.get_by_role("textbox", name="Type a message").fill("Hello")
    page.get_by_role("button", name="Send").click()
    answers = page.get_by_role("group", name="Assistant message")
    expect(answers).to_have_count(turn)
    answer = answers.last
    expect(answer.get_by_role("button", name="Regenerate")).to_be_visible()
    expect(answer.get_by_role("paragraph")).to_have_text(
        re.compile(rf"^(\s*\w+\b){{{tokens}}}\s*$")
    )
    expect(page.get_by_role("alertdialog")).to_have_count(0)
    expect(page.locator("[data-sonner-toast][data-type=error]")).to_have_count(0)


def loaded(running, key=""):
    status = running.http.get("/llamasup/status", headers={"x-api-key": key}).json()
    return [one["name"] for one in status["models"] if one["state"] != "unloaded"]


def leads_to_the_status_page(running):
    return running.http.get("/").headers.get("location") == "llamasup/"


@pytest.mark.parametrize("key", [None, "key"])
def test_a_chat_under_run(page, launch, tiny, key):
    running = launch(tiny, "-n", 20, *(["--api-key", key, "--api-prefix", "/llm"] if key else []))
    page.goto(running.url)  # With the prefix, this lacks its last slash.
    if key:
        sign_in(page, key)
    ask(page, 20)


@pytest.mark.parametrize("key", ["boss", "guest"])
def test_choosing_a_model_under_serve(page, serve, key):
    running = serve(TEAM)
    page.goto(running.url)
    sign_in(page, key)
    page.get_by_role("button", name="alpha").click()
    expect(page.get_by_role("option")).to_have_count(3 if key == "boss" else 2)
    assert loaded(running, "boss") == []
    page.get_by_role("option", name="beta").click()
    ask(page, 7)
    assert loaded(running, "boss") == ["beta"]


def test_a_preset_holds_for_the_whole_chat(page, serve):
    running = serve(f'{ONE_MODEL}\npresets.brief = {{ model = "alpha", max_tokens = 3 }}')
    page.goto(running.url)
    page.get_by_role("button", name="alpha").click()
    page.get_by_role("option", name="brief").click()
    for turn in (1, 2):
        ask(page, 3, turn)


def test_an_answer_outlasts_a_crash(page, launch, tiny):
    running = launch(tiny, "-n", 6000)
    page.goto(running.url)
    page.get_by_role("textbox", name="Type a message").fill("Hello")
    with page.expect_response(f"**{CHAT}"):
        page.get_by_role("button", name="Send").click()
    running.kill_worker()
    expect(page.get_by_role("button", name="Regenerate")).to_be_visible(timeout=PATIENCE * 1000)
    answer = page.get_by_role("group", name="Assistant message").get_by_role("paragraph")
    until(lambda: len(answer.inner_text().split()) == 6000)
    assert COMPLETED in running.stderr


@pytest.mark.parametrize("verb", ["run", "serve"])
def test_a_reloaded_page_finds_its_stream_and_stops_it(page, launch, tiny, serve, verb):
    two_models = f'{ONE_MODEL}\nmodels.beta.model = "tiny.gguf"'
    running = launch(tiny) if verb == "run" else serve(two_models)
    page.goto(running.url)
    page.get_by_role("textbox", name="Type a message").fill("Hello")
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("group", name="Assistant message")).to_contain_text("blue")
    with page.expect_response("**/v1/streams/lookup") as lookup:
        page.reload()
    assert lookup.value.ok
    with page.expect_response(lambda response: response.request.method == "DELETE") as stop:
        page.get_by_role("main").get_by_role("button", name="Stop").last.click()
    assert stop.value.ok


def test_a_browser_drops_its_stored_page_once_that_is_turned_off(page, serve):
    port = free_port()
    running = serve(ONE_MODEL, "--port", port)
    page.goto(running.url)
    page.wait_for_function("navigator.serviceWorker.ready")
    running.close()
    serve(ONE_MODEL, "--port", port, "--no-ui")
    page.reload()
    page.wait_for_url("**/llamasup/")


def test_its_files_need_no_key_and_no_model(serve, built):
    running = serve(TEAM, "--api-prefix", "/llm")
    http = running.http
    for file in filter(lambda path: path.is_file(), built.rglob("*")):
        assert http.get(f"/{file.relative_to(built)}").content == file.read_bytes()
    index = http.get("/")
    assert index.headers["cache-control"] == "no-cache"
    assert http.get("/", headers={"if-none-match": index.headers["etag"]}).status_code == 304
    assert http.head("/").status_code == 200
    assert httpx.get(f"{running.url}?q=a", trust_env=False).headers["location"] == "./llm/?q=a"
    for path in ("/props", "/_app", "/other.js", f"/%2e%2e/{built.name}/sw.js", f"/{'a' * 300}.js"):
        assert http.get(path).status_code == 401
    assert loaded(running, "boss") == []


def test_it_carries_its_licences(built):
    text = (built / "LICENSES.txt").read_text()
    for name in ("apps/chat/LICENSE", "svelte/LICENSE", "fonts/OFL.txt", "BRAND-USAGE.md"):
        assert name in text


def test_no_ui_turns_it_off(launch, tiny, serve):
    for running in (launch(tiny, "--no-ui"), serve(ONE_MODEL, "--no-ui")):
        assert leads_to_the_status_page(running)
        assert "--no-ui" in running.http.get("/index.html").text
        assert running.http.head("/").status_code == 200
    one_without = f'models.first = {{ model = "tiny.gguf", ui = false }}\n{ONE_MODEL}'
    assert serve(one_without).http.get("/").status_code == 200


def test_path_wins_and_its_files_need_the_key(launch, tiny, tmp_path):
    (tmp_path / "index.html").write_text("Mine")
    (tmp_path / "build.json").write_text("{}")
    http = launch(tiny, "--path", tmp_path, "--api-key", "key").http
    assert http.get("/").text == "Mine"
    assert http.get("/build.json").status_code == 401


def test_another_binary_answers_for_its_own_page(launch, tiny, wrapped):
    http = launch(tiny, "--server", wrapped(""), "--api-key", "key").http
    assert http.get("/").headers["server"] == "llama.cpp"
    assert http.head("/").status_code == 200


def test_without_the_page(launch, tiny, serve, tmp_path):
    variables = {"LLAMASUP_HOME": str(tmp_path / "home"), "LLAMA_API_KEY": "key"}
    for running in (launch(tiny, variables=variables), serve(ONE_MODEL, variables=variables)):
        assert leads_to_the_status_page(running)
        assert running.http.head("/").status_code == 200
        assert "llamasup build --chat-page" in running.stdout


def test_the_banner_names_both_ways_to_chat(launch, tiny, serve):
    for running in (launch(tiny), serve(ONE_MODEL)):
        assert f"Chat page: {running.url}/\n" in running.stdout
        words = re.search("Chat: llamasup (.*)", running.stdout)[1].split()
        assert llamasup(*words, "--max-tokens", 2, stdin="Hello\n").stdout.strip()


def test_the_command(built):
    assert json.loads(llamasup("build", "--chat-page", "--json").stdout) == {"path": str(built)}
    assert str(built) in llamasup("doctor").stdout
    assert "builds no server" in llamasup("build", "--chat-page", "--backend", "cpu").stderr


def test_a_failed_build_says_why_and_keeps_the_page(built, tmp_path):
    offline = {"npm_config_offline": "true", "npm_config_cache": str(tmp_path)}
    result = llamasup("build", "--chat-page", "--force", **offline)
    assert result.returncode == 1
    assert re.search("could not be built.*ENOTCACHED.*registries", result.stderr, re.DOTALL)
    assert (built / "index.html").exists()
    assert not built.with_suffix(".work").exists()
