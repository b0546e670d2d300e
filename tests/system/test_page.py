"""The status page, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from prerequisites import require
from running import Running

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def running(tiny, embedder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    (folder / "llamasup.toml").write_text(f"""
        api-key = "key"
        api-prefix = "/llm"
        memory = "1GiB"
        models."{HOSTILE}".model = "{tiny}"
        models.embed.model = "{embedder}"
    """)
    running = Running([folder], folder / "serve", verb="serve")
    yield running.ready()
    running.close()


@pytest.fixture
def page(running):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    require(program, "Chromium")
    complaints = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page()
        page.on("dialog", complaints.append)
        page.on("pageerror", complaints.append)
        page.on("request", lambda one: one.url.startswith(running.url) or complaints.append(one))
        expect.set_options(timeout=60_000)
        page.goto(f"{running.url}/")
        yield page
    assert complaints == []


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Use key").click()


def test_it_shows_nothing_without_the_key(page):
    sign_in(page, "wrong")
    expect(page.get_by_role("status")).to_have_text("That key is wrong")
    assert "embed" not in page.content()


def test_loading_asking_and_unloading(page):
    sign_in(page, "key")
    row = page.get_by_role("row").filter(has_text=HOSTILE)
    row.get_by_role("button", name="Load").click()
    expect(row.locator(".state")).to_have_text("ready")
    expect(page.locator("#memory")).to_contain_text("of 1.0 GiB allowed")
    expect(row.locator(".layers")).to_have_text("3 on CPU")
    expect(row.locator(".memory")).to_have_text("host 92 MiB")
    expect(row.locator(".allowance")).to_contain_text("MiB of prompt cache")
    expect(row.locator(".context")).to_have_text("32768")
    expect(page.locator("#memory")).to_contain_text("host: 92 MiB of")
    expect(page.locator("#events")).to_contain_text(f"[{HOSTILE}] Loaded in")
    expect(page.locator("#lines")).to_contain_text("listening on")

    page.get_by_label("Prompt").fill("Hello")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#speed")).to_contain_text("512 tokens")
    assert len(page.locator("#answer").inner_text().split()) == 512
    expect(page.locator("#plot circle")).to_have_count(1)
    assert page.locator("img").count() == 0

    row.get_by_role("button", name="Unload").click()
    expect(row.locator(".state")).to_have_text("unloaded")
