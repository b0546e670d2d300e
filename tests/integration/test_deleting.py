"""A running server frees room in folders that it shares with the files of others."""

import os

from running import until
from stores import put


def test_only_our_own_files_make_room(launch, tiny, tmp_path):
    disk, cache = tmp_path / "disk", tmp_path / "home/cache"
    theirs = ["videos/holiday.mp4", "models/pytorch_model.bin"]
    ours = f"v2-{'0' * 32}/old.bin"
    put(disk, dict.fromkeys([*theirs, ours], tiny))
    for name in theirs:
        os.utime(disk / name, (0, 0))
    (claim := cache / "claims/insurance.json").parent.mkdir(parents=True)
    claim.write_text("{}")
    (cache / "prompts").symlink_to(disk)
    running = launch(tiny, "--keep-cache", "1MiB", variables={"LLAMASUP_HOME": str(cache.parent)})
    running.http.post("/completion", json={"prompt": "a" * 300, "n_predict": 1})
    running.process.terminate()
    running.wait()
    until(lambda: [path for path in disk.glob("v2-*/*.bin") if path != disk / ours])
    assert not (disk / ours).exists()
    assert claim.exists() and all((disk / name).exists() for name in theirs)
