"""Who may reach the proxy: addresses, Host, Origin, keys and TLS."""

import socket
import ssl
import tempfile

import anthropic
import httpx
import openai
import psutil
import pytest
import trustme

from running import MESSAGES, chat, llamasup, until


def status(running, path="/props", **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return running.http.get(path, headers=named).status_code


def test_only_loopback_is_bound(served):
    connections = psutil.Process(served.process.pid).net_connections("inet")
    assert {one.laddr.ip for one in connections if one.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.parametrize(
    "host", ["localhost:1", "LOCALHOST", "192.0.2.1", "[::1]:80", socket.gethostname()]
)
def test_hosts_that_no_page_can_claim_pass(served, host):
    assert status(served, host=host) == 200


@pytest.mark.parametrize(
    "host", ["evil.example", "localhost.evil.example", "127.0.0.1.evil.example", "a@localhost"]
)
def test_a_foreign_host_is_refused(served, host):
    response = served.http.get("/props", headers={"host": host})
    assert response.status_code == 403
    assert "--allowed-hosts" in response.text
    assert status(served, "/health", host=host) == 200


@pytest.mark.parametrize(
    "origin", ["https://evil.example", "null", "http://192.0.2.1", "http://localhost.evil.example"]
)
@pytest.mark.parametrize("method", ["POST", "OPTIONS"])
def test_a_foreign_origin_is_refused(served, origin, method):
    response = served.http.request(method, "/tokenize", headers={"origin": origin})
    assert response.status_code == 403
    assert "--cors-origins" in response.text
    assert "access-control-allow-origin" not in response.headers


def test_a_link_on_another_site_is_refused(served):
    assert status(served, sec_fetch_site="cross-site") == 403


def test_a_page_on_this_machine_passes(served):
    response = served.http.get("/props", headers={"origin": "http://localhost:3000"})
    assert response.headers["access-control-allow-origin"] == "http://localhost:3000"
    assert response.status_code == 200


def test_with_tools_only_our_own_origin_passes(launch, tiny):
    running = launch(tiny, "--tools", "get_info")
    assert status(running, "/tools", origin="http://localhost:3000") == 403
    assert status(running, "/tools", origin=running.url) == 200


def test_the_named_settings_allow_them(launch, tiny):
    allowed = ["--allowed-hosts", "llm.example,*.lan", "--cors-origins", "https://app.example/"]
    running = launch(tiny, *allowed, "--api-key", "key", "--cors-methods", "POST")
    for host in ("llm.example:80", "box.lan"):
        assert status(running, host=host, origin="https://app.example", x_api_key="key") == 200
    assert status(running, origin="https://other.example", x_api_key="key") == 403
    preflight = {"origin": "https://app.example", "access-control-request-headers": "authorization"}
    headers = running.http.options("/v1/chat/completions", headers=preflight).headers
    assert headers["access-control-allow-origin"] == "https://app.example"
    assert headers["access-control-allow-headers"] == "authorization"
    assert headers["access-control-allow-methods"] == "POST"


def test_a_valid_key_excuses_the_host_but_never_the_origin(launch, tiny):
    running, host = launch(tiny, "--api-key", "key"), "host.docker.internal:8080"
    assert status(running, host=host, x_api_key="key") == 200
    for _ in range(2):
        assert status(running, host=host, x_api_key="wrong") == 403
    for origin in ("https://evil.example", f"http://{host}"):
        assert status(running, host=host, origin=origin, x_api_key="key") == 403
    preflight = {"host": host, "origin": "http://localhost:3000"}
    assert running.http.options("/props", headers=preflight).status_code == 200
    until(lambda: running.stderr.count("The origin") == 2)
    assert running.stderr.count(f"from 127.0.0.1 was refused. The host '{host}'") == 1


def test_a_literal_origin_allows_its_host_and_a_pattern_does_not(launch, tiny):
    origins = "https://app.example:8443,https://*.lan,vscode-webview://*,app://thing"
    running = launch(tiny, "--cors-origins", origins)
    hosts = {"app.example": 200, "box.lan": 403, "thing": 403}
    assert {host: status(running, host=host) for host in hosts} == hosts
    origins = {
        **dict.fromkeys(("vscode-webview://1a2b", "https://box.lan"), 200),
        **dict.fromkeys(("https://box.lan.evil.example", "https://boxxlan", "http://box.lan"), 403),
    }
    assert {origin: status(running, origin=origin) for origin in origins} == origins


def test_a_comment_after_a_key_is_warned_of(tiny, tmp_path):
    (tmp_path / "keys").write_text("a#b\nhush # bob\n")
    text = llamasup("check", tiny, "--api-key-file", tmp_path / "keys").stderr
    assert (text.count("are part of that key"), "line 2" in text, "hush" in text) == (
        1,
        True,
        False,
    )


def test_keys_from_every_source_open_it_and_nothing_else(launch, tiny, tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbffirst\r\n\r\n# comment\r\n second \r\n")
    words = ["--api-key", "a,b", "--api-key-file", tmp_path / "keys"]
    running = launch(tiny, *words, variables={"LLAMA_API_KEY": "inherited"})
    for key in ("a", "b", "first", "second", "inherited"):
        assert status(running, authorization=f"Bearer {key}") == 200
    for key in ("a,b", "# comment", "firs", "FIRST", ""):
        assert status(running, x_api_key=key) == 401
    for path in ("/v1/models", "/metrics", "/health/%2e%2e/props", "/props%3F.js", "/props?.js"):
        assert status(running, path) == 401
    assert status(running, "/health") == 200


def test_the_sdks_understand_a_wrong_key(launch, tiny):
    running = launch(tiny, variables={"LLAMA_API_KEY": "right"})
    request = {"model": "any", "messages": MESSAGES, "max_tokens": 1}
    with openai.OpenAI(base_url=f"{running.url}/v1", api_key="wrong") as client:
        with pytest.raises(openai.AuthenticationError):
            client.chat.completions.create(**request)
        assert client.with_options(api_key="right").chat.completions.create(**request).choices
    with anthropic.Anthropic(base_url=running.url, api_key="wrong") as client:
        with pytest.raises(anthropic.AuthenticationError):
            client.messages.create(**request)
        assert client.with_options(api_key="right").messages.create(**request).content


def test_no_empty_key_source_leaves_it_open(refusal, tiny, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("# none yet\n")
    assert "holds no key" in refusal(tiny, "--api-key-file", tmp_path / "keys")
    (tmp_path / "keys").write_text("key", encoding="utf-16")
    assert "Save it as UTF-8" in refusal(tiny, "--api-key-file", tmp_path / "keys")
    monkeypatch.setenv("LLAMA_ARG_API_KEY", "a name that looks right")
    assert "Use LLAMA_API_KEY" in refusal(tiny)
    monkeypatch.setenv("LLAMA_API_KEY", "")
    assert "LLAMA_API_KEY is empty" in refusal(tiny)


def test_tls(launch, tiny, tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    files = ["--ssl-cert-file", tmp_path / "cert.pem", "--ssl-key-file", tmp_path / "key.pem"]
    url = launch(tiny, *files).url
    context = ssl.create_default_context()
    authority.configure_trust(context)
    assert url.startswith("https://")
    with httpx.Client(verify=context, trust_env=False) as http:
        assert http.post(f"{url}/v1/chat/completions", json=chat(2)).status_code == 200


def test_a_prefix_moves_every_route(launch, tiny):
    running = launch(tiny, "--api-prefix", "/llm")
    root = running.url.removesuffix("/llm")
    paths = ("/llm/props", "/llm/health", "/props", "/llmprops")
    assert [status(running, root + path) for path in paths] == [200, 200, 404, 404]


def test_several_hosts_and_a_socket_left_by_a_killed_server(launch, tiny):
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/front.sock"
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(path)
        running = launch(tiny, "--host", f"localhost,127.0.0.1,{path}")
        with httpx.Client(transport=httpx.HTTPTransport(uds=path)) as http:
            assert http.get("http://localhost/props").status_code == status(running) == 200


def test_a_credential_that_never_arrived_does_not_leave_the_server_open(
    refusal, check, tiny, tmp_path, monkeypatch
):
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    assert "api-keys cannot be read" in refusal(tiny)
    (tmp_path / "api-keys").write_text("key")
    assert check(tiny).access.keys == ("key",)
