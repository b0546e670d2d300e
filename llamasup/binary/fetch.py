"""Getting the pin's files from a folder, an archive, upstream's repository or the mirror."""

import os
import shutil
import sys
import zipfile
import zlib
from pathlib import Path

from llamasup.binary.git import NOT_SOURCE, git
from llamasup.binary.pin import Mirror, Pin
from llamasup.errors import BuildError, InputError
from llamasup.events import Level, Listener, Notice
from llamasup.system.tools import ToolError, helper_environment, pip

if sys.version_info >= (3, 11, 4):
    import tarfile
else:  # Debian 12 has 3.11.2, whose tarfile lacks the filters that make extraction safe.
    from backports import tarfile  # type: ignore[no-redef]

STALL_SECONDS = 60
# Where the tree lies in a checkout, in a release archive and in the mirror.
_PLACES = (".", "*", "vendor/llama.cpp", "*/vendor/llama.cpp")


def copy_source(source: Path, scratch: Path) -> Path:
    """Put the user's folder or archive under `scratch`, and return the tree's root there."""
    if not source.is_dir():
        return _unpack(source, scratch)
    root = find_root(source, source)
    ignored: set[Path] = set()
    if (root / ".git").is_dir():  # a checkout may hold build output beside the source
        listing = ["ls-files", "--others", "--ignored", "--exclude-standard", "--directory"]
        git(root, *listing, on_line=lambda line: ignored.add(root / line))

    def skipped(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name in NOT_SOURCE or Path(folder, name) in ignored]

    return shutil.copytree(root, scratch / "copy", symlinks=True, ignore=skipped)


def download_source(pin: Pin, scratch: Path, listener: Listener) -> Path:
    """Fetch the pin under `scratch`, and return the tree's root there."""
    listener(Notice(f"Fetching llama.cpp {pin.version} from {pin.repository}"))
    try:
        return from_repository(pin.repository, pin.commit, scratch / "checkout")
    except ToolError as error:
        failures = f"From the repository: {error}"
    if pin.mirror:
        listener(Notice(f"That failed; trying the mirror, {pin.mirror.requirement}", Level.WARNING))
        try:
            return _from_mirror(pin.mirror, scratch, listener)
        except ToolError as error:
            failures += f"\nFrom the mirror: {error}"
    raise BuildError(
        f"The source could not be fetched.\n{failures}\nCheck the network, or get commit "
        f"{pin.commit} elsewhere and pass it as `llamasup build --source DIR|ARCHIVE`."
    )


def from_repository(repository: str, commit: str, checkout: Path) -> Path:
    checkout.mkdir()
    git(checkout, "init", "--quiet")
    stall = ["-c", "http.lowSpeedLimit=1", "-c", f"http.lowSpeedTime={STALL_SECONDS}"]
    git(checkout, *stall, "fetch", "--quiet", "--depth=1", repository, commit)
    git(checkout, "-c", "core.autocrlf=false", "checkout", "--quiet", "FETCH_HEAD")
    return checkout


def _from_mirror(mirror: Mirror, scratch: Path, listener: Listener) -> Path:
    # With the hash, pip refuses any other file before it runs the package's own code.
    wanted = scratch / "mirror.txt"
    wanted.write_text(f"{mirror.requirement} --hash=sha256:{mirror.sha256}\n")
    package = mirror.requirement.partition("==")[0]
    download = ["download", "--no-deps", "--no-binary", package]
    pip(helper_environment("pip", [], listener), *download, "-r", wanted, "--dest", scratch)
    return _unpack(next(scratch.glob("*.tar.gz")), scratch)


def _unpack(archive: Path, scratch: Path) -> Path:
    folder = scratch / "unpacked"
    try:
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
        else:
            with zipfile.ZipFile(archive) as zipped:
                for member in zipped.infolist():
                    path = Path(zipped.extract(member, folder))
                    if member.external_attr >> 16 & 0o100:  # the tree hash covers this bit
                        path.chmod(0o755)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(
            f"{archive} is not a whole tar or zip archive ({error}). Download it again."
        ) from error
    return find_root(folder, archive)


def find_root(folder: Path, origin: Path) -> Path:
    for place in _PLACES:
        for marker in sorted(folder.glob(os.path.normpath(f"{place}/ggml/CMakeLists.txt"))):
            return marker.parent.parent
    raise InputError(f"{origin} holds no llama.cpp source. Pass a checkout or an archive of one.")
