"""What an Ollama model's Modelfile sets, as defaults for its requests."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llamasup.conversation.dialects.ollama.requests import generate
from llamasup.options.model import Options

# The options that set the same as a request's fields, where their names differ.
_OPTIONS = {
    "temperature": "temp",
    "typical_p": "typical",
    "mirostat_tau": "mirostat_ent",
    "mirostat_eta": "mirostat_lr",
    "max_tokens": "n_predict",
    "n_keep": "keep",
    "stop": "reverse_prompt",
}
_MARKER = re.compile(r"<.+>|\[.+\]")


@dataclass(frozen=True)
class Modelfile:
    system: str | None = None
    sampling: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # a request's fields
    has_the_only_template: bool = False  # It is in Go's language, which llama-server cannot run.

    def without(self, options: Options) -> "Modelfile":
        """Leave out what these options set, since the user has chosen those for this launch."""
        sampling = {
            name: value
            for name, value in self.sampling.items()
            if getattr(options, _OPTIONS.get(name, name), None) is None
        }
        has_another = options.chat_template or options.chat_template_file
        return Modelfile(self.system, sampling, self.has_the_only_template and not has_another)


def read_parameters(parameters: dict[str, Any], template: str) -> tuple[dict[str, Any], list[str]]:
    """Return the fields for a request, and the names of the parameters that have none.

    They mean what a request's "options" do. `template` is the model's Jinja template.
    """
    plain, asked = (
        generate({"prompt": "-", "raw": True, "options": one}) for one in ({}, parameters)
    )
    fields = {name: value for name, value in asked.body.items() if name not in plain.body}
    # Ollama needs a template's markers as stop words. Here they would cut off thoughts and calls.
    stops = fields.pop("stop", None)
    words = [str(one) for one in stops] if isinstance(stops, list) else []
    if own := [word for word in words if not (_MARKER.fullmatch(word) and word in template)]:
        fields["stop"] = own
    return fields, list(asked.ignored)
