"""A running server frees room in folders that it shares with the files of others."""

import os

from running import until
from stores import put


def test_the_limit_of_saved_conversations_spares_other_files(launch, tiny, tmp_path):
    disk, cache = tmp_path / "disk", tmp_path / "home/cache"
    theirs = ["videos/holiday.mp4", "v2-final/pytorch_model.bin"]
    ours = f"v2-{'0' * 32}/old.bin"
    put(disk, dict.fromkeys([*theirs, ours], tiny))
    for name in theirs:
        os.utime(disk / name, (0, 0))
    cache.mkdir(parents=True)
    (cache / "prompts").symlink_to(disk)
    launch(tiny, "--keep-cache", "1MiB", variables={"LLAMASUP_HOME": str(cache.parent)})
    until(lambda: not (disk / ours).exists())
    assert all((disk / name).exists() for name in theirs)
