"""The team guide's nginx config, in front of a real server."""

import re
import shutil
import ssl
import subprocess
from pathlib import Path

import httpx
import trustme

from prerequisites import require
from running import CHAT, ENDLESS, chat, free_port, until

GUIDE = Path(__file__).parents[2] / "docs" / "team.md"
AROUND = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
  access_log off; client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
  uwsgi_temp_path .; scgi_temp_path .;
  %s
}
"""


def test_streams_large_prompts_and_the_page_pass(launch, tiny, tmp_path):
    nginx = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
    require(nginx, "nginx")
    running, port = (
        launch(tiny, "--api-key", "key", "--allowed-hosts", "llm.example.com"),
        free_port(),
    )
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    config = re.search(r"```nginx\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]
    config = re.sub(r"/etc/ssl/llm\.\w+", str(tmp_path / "pem"), config)
    config = config.replace("443", f"127.0.0.1:{port}").replace(
        "http://127.0.0.1:8080", running.url
    )
    (tmp_path / "nginx.conf").write_text(AROUND % config)
    name = f"llm.example.com:{port}"
    headers = {"host": name, "origin": f"https://{name}", "x-api-key": "key"}
    with (
        subprocess.Popen([nginx, "-p", tmp_path, "-c", tmp_path / "nginx.conf"]) as process,
        httpx.Client(
            base_url=f"https://127.0.0.1:{port}", headers=headers, verify=context, trust_env=False
        ) as http,
    ):
        try:
            until((tmp_path / "nginx.pid").exists)
            assert "<h1>llamasup" in http.get("/llamasup", follow_redirects=True).text
            assert http.post(CHAT, json=chat(1, user="a" * 2_000_000)).status_code == 200
            with http.stream("POST", CHAT, json=chat(ENDLESS, stream=True)) as response:
                assert next(response.iter_lines()).startswith("data: ")
            until(lambda: http.get("/llamasup/requests").json()["requests"][-1]["status"] == 499)
        finally:
            process.kill()
