"""A model from a plain address (--model-url, --mmproj-url), kept in the cache."""

import hashlib
from pathlib import Path

import httpx

from llamasup.errors import DownloadError, InputError
from llamasup.events import Listener, Progress
from llamasup.models.gguf import read_header_as
from llamasup.models.shards import shard_names
from llamasup.system.folders import cache_folder, exclusive

STALL_SECONDS = 60


def download(address: str, offline: bool, listener: Listener) -> Path:
    """Return the cached copy of this address's file. Download it and its shards if need be."""
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL:
        raise InputError("A model's address is malformed. Write https://HOST/PATH.") from None
    parent, _, name = url.path.rpartition("/")
    folder = cache_folder() / "downloads" / hashlib.sha256(address.encode()).hexdigest()[:12]
    names = shard_names(name)
    targets = [folder / f"{shard.removesuffix('.gguf')}.gguf" for shard in names]
    with exclusive(folder, f"downloading {name}", listener):
        folder.mkdir(exist_ok=True)
        for shard, target in zip(names, targets, strict=True):
            if target.exists():
                continue
            if offline:
                raise DownloadError(f"{shard} is not in the cache. Run once without --offline.")
            _save(
                url if shard == name else url.copy_with(path=f"{parent}/{shard}"), target, listener
            )
    return targets[0]


def _save(url: httpx.URL, target: Path, listener: Listener) -> None:
    public = url.copy_with(userinfo=b"", query=None)  # either part may hold a credential
    partial = target.with_suffix(".partial")
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=STALL_SECONDS) as response:
            if not response.is_success:
                raise DownloadError(f"{public} answered {response.status_code}. Check the address.")
            size = int(response.headers.get("content-length", 0))
            with partial.open("wb") as file:
                for chunk in response.iter_bytes():
                    file.write(chunk)
                    if size:
                        done = response.num_bytes_downloaded / size
                        listener(Progress(f"Downloading {target.name}", done))
        read_header_as(partial, str(public))  # so that a login page is not cached as the model
        partial.rename(target)
    except httpx.HTTPError as error:
        raise DownloadError(f"{public} could not be fetched: {error!r}. Try again.") from None
    finally:
        partial.unlink(missing_ok=True)
