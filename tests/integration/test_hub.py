"""Remote models. The real hub is used for safetensors; GGUF repositories come from a local one."""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse
from pathlib import Path

import openai
import pytest

from llamasup.errors import InputError
from llamasup.models.selection import choose_gguf, choose_projector, converter_inputs
from running import llamasup
from tiny_model import write_tiny_model

FILES = [
    *("m-BF16.gguf", "m-F16.gguf", "m-Q4_K.gguf", "m-Q4_K_M.gguf", "m.imatrix.gguf"),
    *("Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    *("mmproj-BF16.gguf", "mmproj-F16.gguf", "README.md"),
]


@pytest.mark.parametrize(
    ("quant", "name"),
    [
        (None, "m-Q4_K_M.gguf"),
        ("q4_k", "m-Q4_K.gguf"),
        ("F16", "m-F16.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_quant_is_matched_as_a_whole_word(quant, name):
    assert choose_gguf(FILES, "o/r", quant) == name


def test_a_missing_quant_is_not_replaced_by_another():
    with pytest.raises(InputError, match=r"no Q5_K_M file.*m-F16\.gguf"):
        choose_gguf(FILES, "o/r", "Q5_K_M")


def test_the_projector_is_found():
    assert choose_projector(FILES) == "mmproj-F16.gguf"


def test_conversion_downloads_no_code_and_no_pickle():
    wanted = ["config.json", "model.safetensors", "1_Pooling/config.json"]
    assert converter_inputs([*wanted, "model.py", "model.bin", "onnx/config.json"]) == wanted
    assert converter_inputs(["config.json", "model.bin"]) == []


@pytest.fixture
def hub(tiny, tmp_path):
    """The few routes of the hub that a download uses, for the repository owner/repo."""
    model = tiny.read_bytes()
    projector = write_tiny_model(tmp_path / "projector.gguf", architecture="clip").read_bytes()

    def content(name):
        return projector if "mmproj" in name else model

    names = ["m-Q8_0.gguf", "m-F16-00001-of-00002.gguf", "m-F16-00002-of-00002.gguf", "mmproj.gguf"]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.urlsplit(self.path).path
            status, body = 200, content(path)
            if path == "/login.gguf":
                body = b"<html>"
            elif "/owner/repo" not in path:
                status, body = 404, b""
            elif "/tree/" in path:
                entries = [
                    {
                        "type": "file",
                        "path": name,
                        "size": len(content(name)),
                        "oid": name.encode().hex(),
                    }
                    for name in names
                ]
                body = json.dumps(entries).encode()
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in names]
                body = json.dumps(
                    {"id": "owner/repo", "sha": self.server.revision, "siblings": siblings}
                ).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(path.encode()).hexdigest())
            self.send_header("X-Repo-Commit", self.server.revision)
            if status == 404:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        listener.revision = "1" * 40
        listener.url = f"http://127.0.0.1:{listener.server_port}"
        listener.variables = {
            "HF_ENDPOINT": listener.url,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "LLAMASUP_HOME": str(tmp_path / "home"),
        }
        yield listener
        listener.shutdown()


def planned(hub, *words):
    result = llamasup("check", *words, "--json", **hub.variables)
    assert result.returncode == 0, result.stderr
    argv = json.loads(result.stdout)["argv"]
    return {flag: argv[index + 1] for index, flag in enumerate(argv[:-1]) if flag.startswith("--")}


def test_a_hub_model_is_passed_as_files_with_its_projector(hub):
    flags = planned(hub, "hf:owner/repo:f16", "-hfd", "owner/repo:Q8_0", "-hft", "SECRET")
    assert set(flags) == {"--model", "--mmproj", "--spec-draft-model", "--alias"}
    assert Path(flags["--model"]).with_name("m-F16-00002-of-00002.gguf").exists()
    assert Path(flags["--mmproj"]).name == "mmproj.gguf"
    assert Path(flags["--spec-draft-model"]).name == "m-Q8_0.gguf"
    assert flags["--alias"] == "owner/repo:f16"


def test_upstreams_own_flags_name_the_model_too(hub):
    flags = planned(hub, "--no-mmproj", "-hf", "owner/repo", "-hff", "m-Q8_0.gguf")
    assert Path(flags["--model"]).name == "m-Q8_0.gguf"
    assert "--mmproj" not in flags


def test_a_cached_model_needs_no_hub(hub):
    first = planned(hub, "hf:owner/repo")
    hub.shutdown()
    hub.server_close()
    assert planned(hub, "hf:owner/repo") == first
    assert planned(hub, "hf:owner/repo", "--offline")["--model"] == first["--model"]
    uncached = llamasup("check", "hf:owner/other", **hub.variables)
    assert uncached.returncode == 1
    assert "not in the cache" in uncached.stderr


def test_a_reload_keeps_its_revision_until_the_model_is_pulled_again(hub, serve, config):
    def revision_after_a_reload(*words):
        assert llamasup("reload", "--url", running.url, *words).returncode == 0
        return Path(running.model()["command"][2]).parent.name[0]

    text = "[models.a]\nmodel = 'hf:owner/repo:Q8_0'\nno-mmproj = true\npinned = true\n"
    running = serve(text, variables=hub.variables)
    hub.revision = "2" * 40
    assert revision_after_a_reload("--dry-run") == revision_after_a_reload() == "1"
    config(f"{text}ctx-size = 512")
    assert revision_after_a_reload() == "1"
    planned(hub, "hf:owner/repo:Q8_0")
    assert revision_after_a_reload() == "2"


def test_an_unknown_repository_is_wrong_input(hub):
    result = llamasup("check", "hf:owner/typo", **hub.variables)
    assert result.returncode == 2
    assert "no repository owner/typo" in result.stderr


def test_a_typo_costs_no_download(hub):
    assert llamasup("check", "hf:owner/repo", "-c", "x", **hub.variables).returncode == 2
    assert not Path(hub.variables["HF_HUB_CACHE"]).exists()


def test_an_address_is_downloaded_once(hub, tiny):
    address = f"{hub.url}/owner/repo/m.gguf?signature=SECRET"
    first = planned(hub, "--model-url", address)
    assert Path(first["--model"]).read_bytes() == tiny.read_bytes()
    hub.shutdown()
    hub.server_close()
    assert planned(hub, "--model-url", address) == first


@pytest.mark.parametrize(("path", "cause"), [("gone.gguf", "404"), ("login.gguf", "web page")])
def test_a_failed_download_hides_the_addresss_secrets(hub, path, cause):
    result = llamasup("check", "-mu", f"{hub.url}/{path}?signature=SECRET", **hub.variables)
    assert cause in result.stderr
    assert "SECRET" not in result.stderr


@pytest.mark.timeout(1800)  # the first time, it installs torch
def test_a_real_model_is_converted_once_and_answers(launch):
    model = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
    running = launch(model, wait=False).ready(seconds=1700)
    with openai.OpenAI(base_url=f"{running.url}/v1", api_key="none") as client:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(
            model="any", messages=messages, max_tokens=20, temperature=0
        )
    assert "Paris" in reply.choices[0].message.content
    again = llamasup("check", model)
    assert again.returncode == 0
    assert re.fullmatch(r"It would run with 31 layers on CPU; .*\n", again.stderr)
