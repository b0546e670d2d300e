"""No way in is open unless the user has said so."""

import shutil
import ssl
import subprocess
import sys

import httpx
import pytest
import trustme
import websockets

import llamasup as package
from llamasup.plan.config.config import read_config
from prerequisites import require
from ray_cluster import without_a_network
from running import CHAT, ENDLESS, LLAMASUP, MESSAGES, chat, llamasup

MODEL = "models.a = { model = 'tiny.gguf', threads = 1 }"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "127.0.0.1,192.0.2.1", "box.example"])
def test_beyond_loopback_it_needs_a_key_or_leave_to_do_without(check, refusal, tiny, host):
    assert "--no-key" in refusal(tiny, "--host", host)
    assert not check(tiny, "--host", host, "--no-key").access.has_keys
    assert check(tiny, "--host", host, "--no-key", "--api-key", "key").access.has_keys


def test_no_key_does_not_hand_out_tools(refusal, tiny):
    said = refusal(tiny, "--host", "0.0.0.0", "--no-key", "--tools", "all")
    assert "--allow-unauthenticated-tools" in said


def test_a_config_says_it_at_its_top(config):
    refused = llamasup("check", config(f"host = '0.0.0.0'\n{MODEL}"))
    assert (refused.returncode, refused.stderr.count("no-key = true")) == (2, 1)
    assert "llamasup.toml:1: " in refused.stderr
    assert llamasup("check", config(f"host = '0.0.0.0'\nno-key = true\n{MODEL}")).returncode == 0


def test_python_and_the_images_command_on_all_addresses(tiny, pytestconfig):
    is_possible = shutil.which("unshare") and not subprocess.call(without_a_network("true"))
    require(is_possible, "network namespaces and iproute2")
    command = (pytestconfig.rootpath / "Dockerfile").read_text().split("\nCMD ")[1].split("\n")[0]
    program = f"""
import asyncio, subprocess, sys, llamasup
words = {command.replace("/models", str(tiny.parent))}
print(subprocess.call([sys.executable, "-m", "llamasup", *words], timeout=60))
async def main(**more):
    options = llamasup.Options(model={str(tiny)!r}, host="0.0.0.0", threads=1)
    async with llamasup.serve(options, **more) as server, llamasup.Client(server.url) as anyone:
        print(len(await anyone.models()))
try:
    asyncio.run(main())
except llamasup.InputError as error:
    print("no_key=True" in str(error))
asyncio.run(main(no_key=True))
"""
    said = subprocess.check_output(without_a_network(sys.executable, "-c", program), text=True)
    assert said.split() == ["2", "True", "1"]


def test_a_socket_unit_that_is_wider_than_the_config_is_refused(tiny):
    activator = shutil.which("systemd-socket-activate")
    is_possible = activator and not subprocess.call(without_a_network("true"))
    require(is_possible, "systemd, network namespaces and iproute2")
    command = [activator, "-l", "0.0.0.0:80", "-E", "LLAMASUP_SERVER", *LLAMASUP, "run", str(tiny)]
    program = f"""
import socket, subprocess
with subprocess.Popen({command!r}, stderr=subprocess.PIPE, text=True) as server:
    server.stderr.readline()  # It listens now.
    socket.create_connection(("127.0.0.1", 80))
    try:
        print(server.communicate(timeout=60)[1], server.returncode)
    finally:
        server.kill()
"""
    said = subprocess.check_output(without_a_network(sys.executable, "-c", program), text=True)
    assert "the socket unit's address 0.0.0.0" in said and said.split()[-1] == "2"


def test_a_reload_takes_up_a_certificate_and_keeps_the_last_key(serve, config, tmp_path):
    def renew():
        authority, trust = trustme.CA(), ssl.create_default_context()
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
        issued.private_key_pem.write_to_path(tmp_path / "key.pem")
        authority.configure_trust(trust)
        return trust

    def client(trust):
        headers = {"x-api-key": "key"}
        return httpx.Client(base_url=running.url, verify=trust, headers=headers, trust_env=False)

    rest, old = f"ssl-cert-file = 'cert.pem'\nssl-key-file = 'key.pem'\n{MODEL}", renew()
    running = serve(f"api-key = 'key'\n{rest}")
    with client(old) as connected:
        new = renew()
        assert connected.post("/llamasup/reload").json()["settings"] == ["ssl-cert-file"]
        assert connected.post("/llamasup/reload").json()["settings"] == []

        (tmp_path / "key.pem").rename(tmp_path / "kept.pem")
        assert "key.pem does not exist" in connected.post("/llamasup/reload").text
        trustme.CA().private_key_pem.write_to_path(tmp_path / "key.pem")
        assert "cannot be used" in connected.post("/llamasup/reload").text
        (tmp_path / "kept.pem").rename(tmp_path / "key.pem")
        config(f"api-key = 'key'\n{MODEL}")
        assert "TLS cannot change" in connected.post("/llamasup/reload").text

    with client(new) as http:
        config(rest)
        assert "last key" in http.post("/llamasup/reload").text
        assert http.get("/v1/models", headers={"x-api-key": ""}).status_code == 401
        config(f"no-key = true\n{rest}")
        http.post("/llamasup/reload").raise_for_status()
        assert http.get("/v1/models", headers={"x-api-key": ""}).status_code == 200


@pytest.mark.parametrize("key", [None, "key"])
async def test_once_it_is_mounted_its_own_port_serves_only_its_own_client(tiny, key):
    headers = {"authorization": f"Bearer {key}"}
    async with (
        package.serve(package.Options(model=tiny, threads=1, api_key=key)) as server,
        httpx.AsyncClient(base_url=server.url, headers=headers, trust_env=False) as other,
        other.stream("POST", CHAT, json=chat(ENDLESS, stream=True)) as earlier,
        server.client.stream_chat(MESSAGES, max_tokens=500) as ours,
    ):
        host = httpx.ASGITransport(server.app)
        with pytest.raises(httpx.RemoteProtocolError):
            await earlier.aread()
        assert (await ours.reply()).usage.completion_tokens == 500

        await server.reload()
        refused = await other.post(CHAT, json=chat(1))
        assert (refused.status_code, "is mounted" in refused.text) == (403, True)
        with pytest.raises(websockets.InvalidStatus, match="403"):
            await websockets.connect(f"ws{server.url[4:]}/v1/realtime", proxy=None)
        assert (await server.client.chat(MESSAGES, max_tokens=1)).text
        async with httpx.AsyncClient(transport=host, headers=headers) as mounted:
            assert (await mounted.post(f"http://app{CHAT}", json=chat(1))).status_code == 200


@pytest.mark.parametrize(
    "name",
    [
        *("Llamasup.toml", "LLAMASUP.TOML", "llamasup.toml.txt", "llamasup (1).toml"),
        *(".llamasup.toml", "llama-sup.toml", "lamasup.toml", "llamasup.yaml", "llamasup.toml "),
    ],
)
def test_a_config_under_a_nearly_right_name_is_named(config, tmp_path, name):
    if config(MODEL).rename(tmp_path / name).with_name("llamasup.toml").exists():
        pytest.skip("This file system ignores case, so the config is read.")
    for source in (tmp_path, tmp_path / "llamasup.toml"):
        with pytest.raises(package.InputError, match="looks like a config") as caught:
            read_config(source)
        assert name in str(caught.value)


def test_other_files_are_no_config_and_a_dangling_link_is_one(config, tmp_path):
    for name in ("llamasup.log", "llamasup.sock", "llama-swap.yaml", "pyproject.toml"):
        (tmp_path / name).touch()
    assert [entry.name for entry in read_config(tmp_path).entries] == ["tiny"]
    (tmp_path / "llamasup.toml").symlink_to("unmounted/llamasup.toml")
    with pytest.raises(package.InputError, match="cannot be read"):
        read_config(tmp_path)
