"""Laying files out as the programs that download models do."""

import hashlib
import json
import os
import shutil


def put(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / name)


def cache_repository(cache, repository, files, commit="1" * 40):
    """Add a commit to a hub cache as main, and return its snapshot. Each file has its own blob."""
    folder = cache / f"models--{repository.replace('/', '--')}"
    for name, source in files.items():
        blob = folder / "blobs" / hashlib.sha256(name.encode()).hexdigest()
        link = folder / "snapshots" / commit / name
        put(blob.parent, {blob.name: source})
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    (folder / "refs").mkdir(exist_ok=True)
    (folder / "refs/main").write_text(commit)
    return folder / "snapshots" / commit


def ollama_blob(store, content):
    digest = hashlib.sha256(content).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / "blobs" / f"sha256-{digest}").write_bytes(content)
    return {"digest": f"sha256:{digest}", "size": len(content)}


def ollama_manifest(store, **layers):
    """Store these layers' contents, by their kinds, and return the manifest that lists them."""
    listed = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", **ollama_blob(store, content)}
        for kind, content in layers.items()
    ]
    return json.dumps({"schemaVersion": 2, "layers": listed}).encode()
