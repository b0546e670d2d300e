"""Models from the Hugging Face hub, through its own library and cache."""

import functools
import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from llamasup.errors import DownloadError, Fault, InputError
from llamasup.events import Level, Listener, Notice
from llamasup.models import selection
from llamasup.models.convert import convert
from llamasup.models.resolve import Revision, Revisions
from llamasup.models.shards import shard_names

LISTING_SECONDS = 30


@dataclass(frozen=True)
class HubFiles:
    model: Path
    projector: Path | None = None
    head: Path | None = None  # for speculative decoding


class Hub:
    def __init__(
        self, token: str | None, offline: bool, listener: Listener, revisions: Revisions
    ) -> None:
        self._token = token
        self._offline = offline
        self._listener = listener
        self._revisions = revisions

    def fetch_draft(self, name: str, spec_types: Sequence[str]) -> Path:
        """Get the draft head of OWNER/REPO[:QUANT], or its model if it has none."""
        repository, _, quant = name.partition(":")
        files = self._list(repository).files
        file = selection.choose_draft(files, repository, quant or None, spec_types)
        return self.fetch(name, file=file).model

    def fetch(
        self,
        name: str,
        *,
        file: str | None = None,
        projector: bool = False,
        spec_types: Sequence[str] = (),
    ) -> HubFiles:
        """Get OWNER/REPO[:QUANT]. `file` names the file instead of QUANT."""
        repository, _, quant = name.partition(":")
        known = self._revisions.get((name, file))
        revision = known or self._list(repository)
        if file and file not in revision.files:
            raise InputError(Fault(f"{repository} has no file {file}. Check --hf-file.", "hf_file"))
        model = file or selection.choose_gguf(revision.files, repository, quant or None)
        extra = selection.choose_projector(revision.files) if model and projector else None
        wanted = shard_names(model) if model else self._converter_inputs(revision)
        head = selection.choose_head(revision.files, spec_types, model or "", quant or None)
        if not head:
            selection.require_no_head(repository, spec_types)
        wanted += filter(None, (extra, head))
        if known and (main := _cached(repository, wanted)) and main.name != known.cached_main:
            revision = replace(known, commit=main.name)  # It has been pulled again.
        download = functools.partial(self._snapshot, revision, wanted, is_newest=not known)
        if model:
            self._listener(Notice(f"Using {', '.join(wanted)} from {repository}"))
            snapshot = download()
            files = HubFiles(
                snapshot / wanted[0], *(snapshot / one if one else None for one in (extra, head))
            )
        else:
            path = convert(repository, revision.commit, quant or None, download, self._listener)
            files = HubFiles(path)
        main = _cached(repository, wanted)
        self._revisions[name, file] = replace(revision, cached_main=main.name if main else None)
        return files

    def _converter_inputs(self, revision: Revision) -> list[str]:
        if inputs := selection.converter_inputs(revision.files):
            return inputs
        where = "in the cache" if self._offline else "on the hub"
        raise InputError(
            f"{revision.repository} has neither GGUF nor safetensors weights {where}. "
            "Name a repository that has."
        )

    def _snapshot(self, revision: Revision, names: Sequence[str], *, is_newest: bool) -> Path:
        """Return the folder that holds these files, and download them if it lacks any."""
        # The cache comes first, as the library draws progress bars even with nothing to fetch.
        # Only a download that names no commit records it as main, which an offline start needs.
        return _cached(revision.repository, names, revision.commit) or self._download(
            revision.repository, names, None if is_newest else revision.commit
        )

    def _list(self, repository: str) -> Revision:
        """List the repository's files, or the cached ones if the hub cannot be reached."""
        reason = "--offline is set"
        if not self._offline:
            try:
                info = huggingface_hub.model_info(
                    repository, token=self._token, timeout=LISTING_SECONDS
                )
                files = [sibling.rfilename for sibling in info.siblings or []]
                return Revision(repository, str(info.sha), tuple(files))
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
        return Revision(repository, snapshot.name, tuple(files))

    def _download(self, repository: str, names: Sequence[str], commit: str | None = None) -> Path:
        try:
            snapshot = huggingface_hub.snapshot_download(
                repository,
                revision=commit,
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


def _cached(repository: str, names: Sequence[str], commit: str | None = None) -> Path | None:
    """Return the cache's folder of a commit, by default main's, if it has all these files."""
    paths = [
        huggingface_hub.try_to_load_from_cache(repository, name, revision=commit) for name in names
    ]
    is_whole = all(isinstance(path, str) for path in paths)
    return Path(str(paths[0]).removesuffix(names[0])) if is_whole else None


def _summary(error: Exception) -> str:
    """Put an error on one line and mask its token, as the library may quote request headers."""
    text = re.sub(r"Bearer [^']*", "Bearer ***", str(error))
    return " ".join(text.split()) or type(error).__name__
