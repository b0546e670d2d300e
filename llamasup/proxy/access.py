"""Deciding whether a request may pass: its Host, its Origin and its key."""

import fnmatch
import functools
import hashlib
import hmac
import re
import socket
from collections.abc import Mapping

from llamasup.proxy.paths import HEALTH, MODEL_PREFIXES, OWN_PREFIX, PAGES
from llamasup.proxy.response import Headers, HTTPError
from llamasup.spec.access import Access, is_ip_literal
from llamasup.system.machine import is_loopback

_ASSET = re.compile(r"[\w./-]*\.(html|js|css|svg|png|ico|woff2|webmanifest)", re.ASCII)
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d*)?", re.ASCII)


class Guard:
    def __init__(self, access: Access) -> None:
        self.access = access
        # Digests, so that a comparison takes the same time whatever a key's length.
        self._keys = [hashlib.sha256(key.encode()).digest() for key in access.keys]
        name = socket.gethostname().lower()
        short = name.partition(".")[0]
        self._own_names = {name, short, f"{short}.local", *(host.lower() for host in access.hosts)}
        self._knows_host = functools.lru_cache(64)(lambda host: self._host_is_allowed(_name(host)))

    def admit(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        """Raise an HTTPError unless the request may pass."""
        if path in HEALTH:
            return
        host = _text(headers, b"host")
        # A page can point a name of its own at this machine, but not an address or our names.
        if host and not self._knows_host(host):
            raise HTTPError(403, f"The host {host!r} is not allowed. Add it to --allowed-hosts.")
        is_page = method in ("GET", "HEAD") and self._is_page(path)
        if b"origin" in headers and (origin := _text(headers, b"origin")):
            if not self._origin_is_allowed(origin, host):
                raise HTTPError(
                    403, f"The origin {origin!r} is not allowed. Add it to --cors-origins."
                )
        elif b"sec-fetch-site" in headers and not is_page and self._is_foreign_link(headers):
            raise HTTPError(403, "Another site made this request. See --cors-origins.")
        # Browsers send no key with a preflight, or when they load the page that asks for one.
        if self._keys and method != "OPTIONS" and not is_page and not self._has_key(headers):
            raise HTTPError(401, "Invalid API Key. Send it as `Authorization: Bearer KEY`.")

    def cors_headers(self, method: str, headers: Mapping[bytes, bytes]) -> Headers:
        origin = b"origin" in headers and _text(headers, b"origin")
        if not origin or not self._origin_is_allowed(origin, _text(headers, b"host")):
            return []
        cors = [(b"access-control-allow-origin", headers[b"origin"]), (b"vary", b"Origin")]
        if self.access.cors_credentials:
            cors.append((b"access-control-allow-credentials", b"true"))
        if method == "OPTIONS":
            allowed = ", ".join(self.access.cors_headers).encode()
            if allowed == b"*":  # to a browser, * does not cover Authorization
                allowed = headers.get(b"access-control-request-headers", allowed)
            cors.append((b"access-control-allow-headers", allowed))
            cors.append(
                (b"access-control-allow-methods", ", ".join(self.access.cors_methods).encode())
            )
        return cors

    def _is_page(self, path: str) -> bool:
        if path in PAGES:
            return True
        is_ours = path.startswith((OWN_PREFIX, *MODEL_PREFIXES))
        return self.access.public_assets and not is_ours and bool(_ASSET.fullmatch(path))

    def _host_is_allowed(self, name: str) -> bool:
        return (
            self._is_this_machine(name)
            or is_ip_literal(name)
            or any(fnmatch.fnmatchcase(name, allowed) for allowed in self.access.allowed_hosts)
        )

    def _origin_is_allowed(self, origin: str, host: str) -> bool:
        authority = origin.partition("://")[2]
        return (
            "*" in self.access.origins
            or origin in self.access.origins
            or (authority != "" and authority == host)
            # Not any IP literal, as for Host: anyone can serve a page from one.
            or (self.access.local_origins and self._is_this_machine(_name(authority)))
        )

    def _is_foreign_link(self, headers: Mapping[bytes, bytes]) -> bool:
        """An <img> or a link on another site sends no Origin, but the browser marks it."""
        return _text(headers, b"sec-fetch-site") == "cross-site" and "*" not in self.access.origins

    def _is_this_machine(self, name: str) -> bool:
        return name in self._own_names or is_loopback(name)

    def _has_key(self, headers: Mapping[bytes, bytes]) -> bool:
        bearer = re.sub(rb"(?i)^bearer +", b"", headers.get(b"authorization", b""))
        offered = [hashlib.sha256(key).digest() for key in (bearer, headers.get(b"x-api-key", b""))]
        # A sum, not any(), so that the time does not tell which key matched.
        return sum(hmac.compare_digest(offer, key) for offer in offered for key in self._keys) > 0


def _text(headers: Mapping[bytes, bytes], name: bytes) -> str:
    return headers.get(name, b"").decode("latin-1").lower()


def _name(authority: str) -> str:
    """Return the name in HOST[:PORT], or nothing if that is malformed."""
    match = _AUTHORITY.fullmatch(authority)
    return (match[1] or match[2]).rstrip(".") if match else ""
