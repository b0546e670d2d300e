"""Telling models from the other kinds of GGUF file."""

from llamasup.models.gguf import Header
from llamasup.models.selection import is_side_file, starts_as_a_side_file

# This maps a header's architecture or type to the option that takes the file.
ROLES: dict[str | None, str] = {
    "clip": "mmproj",
    "adapter": "lora",
    "controlvector": "control_vector",
}
_DRAFT_HEADS = ("eagle3", "dflash", "gemma4-assistant")


def gguf_role(header: Header) -> str | None:
    """Return the field that takes a file with this header, or None for a model."""
    return ROLES.get(header.architecture) or ROLES.get(header.text("general.type"))


def is_a_model(name: str, header: Header) -> bool:
    """Tell if a file can be served by itself, unlike a projector, an adapter or a draft head."""
    is_imatrix = header.text("general.type") == "imatrix"
    if gguf_role(header) or is_imatrix or header.architecture in _DRAFT_HEADS:
        return False
    # Whole models are called NAME-mtp-Q8_0 or NAME-imatrix too, so only the first word decides.
    return not (starts_as_a_side_file(name) or (is_side_file(name) and not header.has_layer_0))
