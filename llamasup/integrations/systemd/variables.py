"""Which of the installer's variables a unit carries. The config was checked with them."""

import os
import re

from llamasup.events import Level, Listener, Notice

_FOLDERS = (
    *("LLAMASUP_HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE"),
    *("OLLAMA_MODELS", "LMSTUDIO_HOME", "LLAMA_CACHE", "MESA_SHADER_CACHE_DIR"),
)
_CARRIED = re.compile(
    r"HF_(ENDPOINT|HUB_OFFLINE)|(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|LD_LIBRARY_PATH"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|HSA_OVERRIDE_GFX_VERSION|GGML_\w+"
    # Other programs keep secrets in names that begin with VK_, so the loader's are spelled out.
    r"|VK_(ADD_)?DRIVER_FILES|VK_ICD_FILENAMES|VK_LOADER_\w+"
    r"|(MESA_VK|RADV|ANV)_\w+|AMD_VULKAN_ICD|DRI_PRIME|MESA_SHADER_CACHE_(DISABLE|MAX_SIZE)"
)
_WITH_A_FILE = "an EnvironmentFile= that only you can read, added with `systemctl edit`"


def is_carried(name: str, *, for_user: bool) -> bool:
    return bool(_CARRIED.fullmatch(name)) or (for_user and name in _FOLDERS)


def carried_variables(listener: Listener, *, for_user: bool) -> dict[str, str]:
    """Warn of each secret, which stays out because every user can read a unit."""
    variables = {}
    for name, value in sorted(os.environ.items()):
        is_wanted = is_carried(name, for_user=for_user)
        is_an_address = name == "HF_ENDPOINT" or name.lower().endswith("_proxy")
        if name == "HF_TOKEN" or (is_wanted and is_an_address and "@" in value):
            other_way = "hf-token in the config, or " if name == "HF_TOKEN" else ""
            text = f"{name} holds a secret, so it is left out of the unit."
            listener(
                Notice(
                    f"{text} If the service needs it, use {other_way}{_WITH_A_FILE}.", Level.WARNING
                )
            )
        elif is_wanted:
            variables[name] = value
    return variables
