"""Who may reach the proxy, and how: the options that apply to it rather than to the worker."""

import hashlib
import ipaddress
import os
import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llamasup.binary.chat_page import find_chat_page
from llamasup.binary.pin import load_pin
from llamasup.errors import Fault, InputError
from llamasup.options import readers, roles
from llamasup.options.model import FIELD_BY_SPELLING, Options, flag_name, invalid_values
from llamasup.options.settings import Settings
from llamasup.plan.checks.files import file_faults, read_text
from llamasup.plan.keys import Key
from llamasup.system.addresses import is_socket
from llamasup.system.machine import is_loopback

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8080
KEYS_CREDENTIAL = "api-keys"  # the name under which systemd hands us a file of keys
# Each lets a client run commands, touch files or make requests from this machine.
_TOOLS = ("tools", "agent", "mcp_servers_config", "mcp_servers_json", "ui_mcp_proxy")


@dataclass(frozen=True)
class Tls:
    """A certificate and its key, as they were when they were checked."""

    context: ssl.SSLContext = field(compare=False)
    digest: bytes  # of the certificate's file, by which a reload knows that it was renewed


@dataclass(frozen=True)
class Access:
    hosts: tuple[str, ...]
    port: int
    reuse_port: bool
    prefix: str
    keys: tuple[str, ...] = field(repr=False)  # those without a name
    named_keys: tuple[Key, ...]
    tls: Tls | None
    allowed_hosts: tuple[str, ...]
    origins: tuple[str, ...]
    local_origins: bool  # whether any page that this machine serves may call us
    cors_methods: tuple[str, ...]
    cors_headers: tuple[str, ...]
    cors_credentials: bool
    public_assets: bool  # whether the files of a binary's own chat page need no key
    chat_page: Path | None  # the built page, whose files need none
    warnings: tuple[str, ...]  # on the keys

    @property
    def has_keys(self) -> bool:
        return bool(self.keys or self.named_keys)

    @property
    def socket(self) -> str | None:
        """The first host, which clients are told to use, if it is a Unix socket."""
        return self.hosts[0] if is_socket(self.hosts[0]) else None

    @property
    def open_hosts(self) -> list[str]:
        """The addresses that other machines can reach."""
        return [host for host in self.hosts if not (is_socket(host) or is_loopback(host))]


def check_access(
    options: Options, settings: Settings, named_keys: Sequence[Key] = ()
) -> tuple[Access, list[str]]:
    keys, faults, warnings = _keys(options)
    if named_keys and not (keys or any(one.admin for one in named_keys)):
        warnings.append(
            "No key is an admin, so none may reload. Add admin = true to one, and send SIGHUP."
        )
    tools = tools_in(options)
    tls, tls_faults = _tls(options.ssl_cert_file, options.ssl_key_file)
    access = Access(
        hosts=tuple(host.strip("[]") for host in options.host or [DEFAULT_HOST]),
        port=DEFAULT_PORT if options.port is None else options.port,
        reuse_port=bool(options.reuse_port),
        prefix=options.api_prefix or "",
        keys=keys,
        named_keys=tuple(named_keys),
        tls=tls,
        allowed_hosts=settings.allowed_hosts,
        origins=tuple(origin.lower().rstrip("/") for origin in options.cors_origins or ()),
        # As in llama-server, other local pages may not call a server that has tools.
        local_origins=not (options.cors_origins or tools),
        cors_methods=options.cors_methods or ("GET", "POST", "DELETE", "OPTIONS"),
        cors_headers=options.cors_headers or ("*",),
        cors_credentials=options.cors_credentials is not False,
        public_assets=options.path is None,
        chat_page=_chat_page(options),
        warnings=tuple(warnings),
    )
    host_faults = _host_faults(access)
    # A faulty source of keys, or a faulty address, is reported as that.
    if access.open_hosts and not (access.has_keys or faults or host_faults):
        # Upstream makes this check too, but behind its Unix socket it sees only a local address.
        if tools and not options.allow_unauthenticated_tools:
            text = (
                f"{tools[0]} on {access.open_hosts[0]} without an API key lets anyone there act on "
                "this machine. Set LLAMA_API_KEY, or add --allow-unauthenticated-tools."
            )
            faults.append(Fault(text, FIELD_BY_SPELLING[tools[0]], "allow_unauthenticated_tools"))
        elif not settings.no_key:
            faults.append(no_key_fault(access.open_hosts[0]))
    return access, [*faults, *host_faults, *tls_faults]


def no_key_fault(address: str) -> Fault:
    return Fault(
        f"There is no API key, so anyone who can reach {address} could use this server. Give one "
        "with --api-key-file or LLAMA_API_KEY, or allow that with --no-key (no-key = true in a "
        "config, no_key=True in Python).",
        "host",
    )


def tools_in(options: Options) -> list[str]:
    return [flag_name(name) for name in _TOOLS if getattr(options, name)]


def is_ip_literal(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _chat_page(options: Options) -> Path | None:
    """Options that name no model are those of a proxy without workers, such as Ray's ingress."""
    has_a_model = any(getattr(options, name) for name in roles.NAME_THE_MODEL)
    return find_chat_page(load_pin()) if has_a_model and not options.path else None


def _keys(options: Options) -> tuple[tuple[str, ...], list[Fault], list[str]]:
    """Collect the API keys of all sources, as llama-server does, with faults and warnings."""
    keys = [key.get_secret_value() for key in options.api_key or ()]
    faults, warnings = [], list[str]()
    if (variable := os.environ.get("LLAMA_API_KEY")) is not None:
        if reason := invalid_values({"api_key": variable}).get("api_key"):
            faults.append(Fault(f"LLAMA_API_KEY {reason}"))
        else:
            keys += [key.get_secret_value() for key in Options(api_key=variable).api_key or ()]
    files = {
        "--api-key-file": options.api_key_file,
        "LLAMA_ARG_API_KEY_FILE": os.environ.get("LLAMA_ARG_API_KEY_FILE"),
    }
    if credentials := os.environ.get("CREDENTIALS_DIRECTORY"):
        credential = Path(credentials, KEYS_CREDENTIAL)
        # systemd may start us without delivering any credential, as in a container. So a missing
        # file is a fault, unless other credentials did arrive.
        has_others = not credential.exists() and any(credential.parent.glob("*"))
        # A credential never changes, so our unit brings a fresh copy for each reload.
        runtime = os.environ.get("RUNTIME_DIRECTORY")
        if runtime and (copy := Path(runtime, KEYS_CREDENTIAL)).exists():
            credential = copy
        files["The credential"] = None if has_others else credential
    for source, path in files.items():
        if path is not None:
            try:
                keys += _read_keys(Path(path), warnings)
            except InputError as error:
                faults.append(Fault(f"{source} {error}", FIELD_BY_SPELLING.get(source)))
    if "LLAMA_ARG_API_KEY" in os.environ and not keys:
        text = "LLAMA_ARG_API_KEY is read by nothing, so there is no key. Use LLAMA_API_KEY."
        faults.append(Fault(text))
    return tuple(keys), faults, warnings


def _read_keys(path: Path, warnings: list[str]) -> list[str]:
    keys = []
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if line.strip() and not line.lstrip().startswith("#"):
            try:
                keys.append(readers.credential(line))
            except ValueError as error:
                raise InputError(f"{path}, line {number}, {error}") from None
            if re.search(r"\s#", line):
                warnings.append(
                    f"{path}, line {number}: the # and what follows are part of that key. "
                    "Put a comment on a line of its own, or name the key in llamasup.toml."
                )
    if not keys:
        raise InputError(f"{path} holds no key, which would turn authentication off. Add one.")
    return keys


def _host_faults(access: Access) -> list[Fault]:
    name = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", re.ASCII)
    advice = "Give an IP address, a name or PATH.sock; --port is apart."
    return [
        Fault(f"--host {host!r} is no address. {advice}", "host")
        for host in access.hosts
        if not (is_socket(host) or is_ip_literal(host) or name.fullmatch(host))
    ]


def _tls(certificate: Path | None, key: Path | None) -> tuple[Tls | None, list[Fault]]:
    fields = "ssl_cert_file", "ssl_key_file"
    if not (certificate and key):
        alone = "TLS needs both --ssl-cert-file and --ssl-key-file. Add the other."
        return None, [Fault(alone, *fields)] if certificate or key else []
    if of_files := file_faults(Options(ssl_cert_file=certificate, ssl_key_file=key)):
        return None, [fault for some in of_files.values() for fault in some]
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # The empty password keeps OpenSSL from prompting for an encrypted key.
        context.load_cert_chain(certificate, key, password="")
        return Tls(context, hashlib.sha256(certificate.read_bytes()).digest()), []
    except OSError as error:
        text = f"--ssl-cert-file {certificate} and --ssl-key-file {key} cannot be used: {error}."
        advice = "Give a PEM certificate and its own unencrypted PEM key."
        return None, [Fault(f"{text} {advice}", *fields)]
