"""Making text safe to show: it must neither steer a terminal nor give a secret away."""

import re
from collections.abc import Mapping

MASK = "***"
# A password may hold any character, even one that an address must escape. The repeats are bounded,
# because the text may be a client's.
_USER_INFO = re.compile(
    r"(?<=://)(?:[^\s/:]{0,200}:(?!\d+/)\S{0,500}|[^\s/]{1,500})(?=@)"
    r"|(?<![^\s'\"])[\w.-]{1,200}:(?!//)[^\s/]{1,500}(?=@)"
)
_QUERY = re.compile(r"(https?://[^\s?]{1,500}\?)[^\s'\"]+")
# httpx reads a password with a slash in it as a port.
_MISREAD_PORT = re.compile(r"(?<=Invalid port: ')[^']+")
_SOUNDS_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|AUTH|CREDENTIAL", re.IGNORECASE)
_HARMLESS = re.compile(
    r"(GGML|CUDA|HIP|ROCR|HSA|OMP|MESA|RADV|ANV|LD|DYLD|VK_LOADER)_\w+|DRI_PRIME|PATH"
    r"|\w+_(HOME|DIR|PATH|FILES|FILENAMES)"
)


def printable(text: str, keep: str = "\n\t") -> str:
    """Write each control character as its escape, except for those in `keep`."""
    if text.isprintable():
        return text
    return "".join(
        letter if letter.isprintable() or letter in keep else repr(letter)[1:-1] for letter in text
    )


def without_passwords(text: str) -> str:
    """Mask the user, the password and the query of each address, since a query may be signed."""
    if "Invalid port" in text:
        text = _MISREAD_PORT.sub(MASK, text)
    if "@" in text:
        text = _USER_INFO.sub(MASK, text)
    return _QUERY.sub(rf"\1{MASK}", text) if "?" in text else text


def shown_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Any variable may hold a secret, so only short numbers and known settings are shown."""
    return {name: value if _is_harmless(name, value) else MASK for name, value in variables.items()}


def _is_harmless(name: str, value: str) -> bool:
    is_known = _HARMLESS.fullmatch(name) or re.fullmatch(r"\d{0,3}", value)
    return bool(is_known) and not _SOUNDS_SECRET.search(name)
