"""Models from the Hugging Face hub, through its own library and cache."""

import functools
import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from llamasup.errors import DownloadError, InputError
from llamasup.events import Level, Listener, Notice
from llamasup.models import selection
from llamasup.models.convert import convert
from llamasup.models.shards import shard_names

LISTING_SECONDS = 30


@dataclass(frozen=True)
class HubFiles:
    model: Path
    projector: Path | None = None


@dataclass(frozen=True)
class _Listing:
    repository: str
    revision: str
    files: list[str]


class Hub:
    def __init__(self, token: str | None, offline: bool, listener: Listener) -> None:
        self._token = token
        self._offline = offline
        self._listener = listener

    def fetch(self, name: str, *, file: str | None = None, projector: bool = False) -> HubFiles:
        """Get OWNER/REPO[:QUANT]. `file` names the file instead of QUANT."""
        repository, _, quant = name.partition(":")
        listing = self._list(repository)
        if file and file not in listing.files:
            raise InputError(f"{repository} has no file {file}. Check --hf-file.")
        model = file or selection.choose_gguf(listing.files, repository, quant or None)
        if model is None:
            return HubFiles(self._converted(listing, quant or None))
        extra = selection.choose_projector(listing.files) if projector else None
        wanted = shard_names(model) + ([extra] if extra else [])
        self._listener(Notice(f"Using {', '.join(wanted)} from {repository}"))
        snapshot = self._snapshot(listing, wanted)
        return HubFiles(snapshot / wanted[0], snapshot / extra if extra else None)

    def _converted(self, listing: _Listing, quant: str | None) -> Path:
        inputs = selection.converter_inputs(listing.files)
        if not inputs:
            where = "in the cache" if self._offline else "on the hub"
            raise InputError(
                f"{listing.repository} has neither GGUF nor safetensors weights {where}. "
                "Name a repository that has."
            )
        download = functools.partial(self._snapshot, listing, inputs)
        return convert(listing.repository, listing.revision, quant, download, self._listener)

    def _snapshot(self, listing: _Listing, names: Sequence[str]) -> Path:
        """The folder that holds these files. A download of nothing would still draw its bars."""
        cached = [
            huggingface_hub.try_to_load_from_cache(
                listing.repository, name, revision=listing.revision
            )
            for name in names
        ]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0]).removesuffix(names[0]))
        return self._download(listing.repository, names)

    def _list(self, repository: str) -> _Listing:
        """The repository's files, or the cached ones where the hub cannot be asked."""
        reason = "--offline is set"
        if not self._offline:
            try:
                info = huggingface_hub.model_info(
                    repository, token=self._token, timeout=LISTING_SECONDS
                )
                files = [sibling.rfilename for sibling in info.siblings or []]
                return _Listing(repository, str(info.sha), files)
            except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
                raise InputError(
                    f"The hub has no repository {repository} that you may read. Check the name; "
                    "for a private or gated one, accept its terms and set HF_TOKEN."
                ) from error
            except Exception as error:  # the library lets its HTTP client's own errors through
                reason = _summary(error)
                self._offline = True
        try:
            snapshot = self._download(repository, [])
        except DownloadError:
            raise DownloadError(
                f"{repository} is not in the cache, and could not be fetched: {reason}\n"
                "Check the name and the network, or name a GGUF file."
            ) from None
        self._listener(Notice(f"Using the cached {repository}: {reason}", Level.WARNING))
        files = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]
        return _Listing(repository, snapshot.name, files)

    def _download(self, repository: str, names: Sequence[str]) -> Path:
        try:
            snapshot = huggingface_hub.snapshot_download(
                repository,
                allow_patterns=[glob.escape(name) for name in names],
                token=self._token,
                local_files_only=self._offline,
            )
        except Exception as error:
            raise DownloadError(
                f"{repository} could not be downloaded: {_summary(error)}\nCheck the network, the "
                "free disk space and, for a gated model, HF_TOKEN; then run the command again."
            ) from error
        return Path(snapshot)


def _summary(error: Exception) -> str:
    """The library's errors can quote the request's headers."""
    text = re.sub(r"Bearer [^']*", "Bearer ***", str(error))
    return " ".join(text.split()) or type(error).__name__
