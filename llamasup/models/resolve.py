"""Replacing each way of naming a remote model with the path of a local file."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llamasup.events import Listener
from llamasup.models.revision import Revisions
from llamasup.models.selection import spec_type_of
from llamasup.models.shards import first_shard
from llamasup.options.generated import SpecType
from llamasup.options.model import Options
from llamasup.options.readers import HUB_PREFIX
from llamasup.options.roles import DOWNLOAD

if TYPE_CHECKING:
    from llamasup.models.hub import Hub


def fetch_models(
    options: Options, listener: Listener, revisions: Revisions | None = None
) -> Options:
    """Return the same options, naming only files. The server itself never downloads.

    A model that is in `revisions` stays at that one, unless it has been pulled again since. The
    revisions that are used are stored there.
    """

    @functools.cache
    def hub() -> "Hub":
        from llamasup.models.hub import Hub  # slow to import, and most launches do without

        token = options.hf_token.get_secret_value() if options.hf_token else None
        return Hub(token, bool(options.offline), listener, {} if revisions is None else revisions)

    changes: dict[str, Any] = dict.fromkeys(DOWNLOAD)
    spec_types = [kind for kind in options.spec_type or () if kind != SpecType.NONE]
    has_draft = options.spec_draft_model or options.spec_draft_hf
    for field in ("model", "spec_draft_model"):
        if isinstance(path := getattr(options, field), Path):
            changes[field] = first_shard(path)
    if name := hub_name(options.model) or options.hf_repo:
        wanted = options.mmproj_auto is not False and not (options.mmproj or options.mmproj_url)
        heads = () if has_draft else spec_types
        files = hub().fetch(name, file=options.hf_file, projector=wanted, spec_types=heads)
        changes["model"] = files.model
        changes["mmproj"] = options.mmproj or files.projector
        changes["alias"] = options.alias or [name]  # or clients would see a path in the cache
        if files.head:
            changes["spec_draft_model"] = files.head
    if name := hub_name(options.spec_draft_model) or options.spec_draft_hf:
        draft = changes["spec_draft_model"] = hub().fetch_draft(name, spec_types)
        if not spec_types and (kind := spec_type_of(draft.name)):
            changes["spec_type"] = [kind]
    for field, address in (("model", options.model_url), ("mmproj", options.mmproj_url)):
        if address:
            from llamasup.models.download import download

            changes[field] = download(address.get_secret_value(), bool(options.offline), listener)
    return options.replace(**changes)


def hub_name(source: object) -> str | None:
    return source.removeprefix(HUB_PREFIX) if isinstance(source, str) else None
