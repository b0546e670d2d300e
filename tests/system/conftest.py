import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from prerequisites import require


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    require(program, "Chromium")
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=program)
