"""A wheel's files are checked against its manifests. The real wheels are in tests/release."""

import json
import re

import pytest

from llamasup.binary import manifest, wheel
from llamasup.binary.backend import Backend
from llamasup.binary.pin import load_pin
from llamasup.errors import InputError

FILES = ("llama-server", "libggml-cpu-haswell.so", "libggml-vulkan.so")


@pytest.fixture
def installed(tmp_path, monkeypatch):
    monkeypatch.setattr(wheel, "FOLDER", tmp_path)
    for name in FILES:
        (tmp_path / name).write_text(name)
    server, library, extra = (tmp_path / name for name in FILES)
    pin, cache = load_pin(), {"CMAKE_CXX_COMPILER": "c++"}
    own = manifest.manifest_of(server, pin, Backend.CPU, {}, cache, beside=[library.name])
    manifest.write(own, tmp_path / manifest.FILE_NAME)
    theirs = manifest.manifest_of(extra, pin, Backend.VULKAN, {}, cache)
    manifest.write(theirs, tmp_path / wheel.extra_manifest(Backend.VULKAN))
    wheel.check_installation(server)
    return server


@pytest.mark.parametrize("name", FILES)
def test_a_changed_file_is_refused(installed, name):
    installed.with_name(name).write_text(name.upper())
    with pytest.raises(InputError, match="--force-reinstall FOLDER/llamasup-"):
        wheel.check_installation(installed)


def test_a_manifest_without_the_libraries_hashes_still_opens(installed):
    path = installed.with_name(manifest.FILE_NAME)
    record = json.loads(path.read_text())
    del record["beside_sha256"]
    path.write_text(json.dumps(record))
    wheel.check_installation(installed)
    installed.with_name(FILES[1]).unlink()
    with pytest.raises(InputError, match="is missing"):
        wheel.check_installation(installed)


def test_no_page_installs_llamasup_by_its_name(pytestconfig):
    root = pytestconfig.rootpath
    for page in (root / "README.md", root / "CHANGELOG.md", *root.glob("docs/*.md")):
        assert not re.search(r"pipx? install[^`\n]* '?llamasup", page.read_text())
