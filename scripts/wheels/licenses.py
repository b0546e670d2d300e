"""The licences of what a wheel's binaries contain."""

from collections.abc import Iterable
from pathlib import Path

from llamasup.binary.backend import Backend
from llamasup.errors import BuildError

FILE_NAME = "LICENSES.txt"
_SEPARATOR = f"\n{'=' * 80}\n"
_HEADER = """\
These binaries are llama.cpp's, with llamasup's patches. The manifest beside them names the commit.
Below are the licences of llama.cpp and of the libraries in its tree.
"""
_NOTICES = {
    Backend.CPU: """\
stb_image, miniaudio and subprocess.h are in the public domain.
libgomp.so.1 is GCC's OpenMP runtime, unchanged, under the GPL version 3 with the GCC Runtime
Library Exception. Its source is at https://gcc.gnu.org/git/gcc.git.
""",
    Backend.METAL: "stb_image, miniaudio and subprocess.h are in the public domain.\n",
    Backend.VULKAN: """\
The library holds code from the Khronos Group's Vulkan headers, under Apache-2.0 or the MIT licence.
""",
    Backend.CUDA: """\
The library holds code from NVIDIA's CUDA toolkit, under its licence agreement
(https://docs.nvidia.com/cuda/eula/), and from CCCL (https://github.com/NVIDIA/cccl), under
Apache-2.0 with LLVM exceptions and the BSD 3-clause licence.
""",
}
_IN_THE_TREE = ("LICENSE", "licenses/*", "vendor/**/LICENSE*")
# Debian's family and Red Hat's keep the licence of GCC's runtime in these files.
_OF_OPENMP = (
    *("doc/libgomp1/copyright", "common-licenses/GPL-3"),
    *("licenses/libgcc/COPYING3", "licenses/libgcc/COPYING.RUNTIME"),
)


def licenses_text(source: Path, backend: Backend) -> str:
    parts = [_HEADER + _NOTICES[backend], *_texts(source, _IN_THE_TREE)]
    if backend is Backend.CPU:
        if not (openmp := _texts(Path("/usr/share"), _OF_OPENMP)):
            raise BuildError("libgomp's licence is not in /usr/share. Install GCC's documentation.")
        parts += openmp
    return _SEPARATOR.join(parts)


def _texts(root: Path, patterns: Iterable[str]) -> list[str]:
    files = (path for pattern in patterns for path in sorted(root.glob(pattern)))
    return [f"{path.relative_to(root)}\n\n{path.read_text(encoding='utf-8')}" for path in files]
