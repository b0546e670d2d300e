"""The bounds on all that drives the engine's time or memory, far above what clients send."""

import itertools

from llamasup.conversation.decoding import InvalidRequest, Json, to_json
from llamasup.conversation.schemas import alternatives, is_branching, places_of, schemas_in

LONGEST_WINDOW = 1 << 20  # The engine allocates 4 bytes for each of these tokens.
MAX_PROMPTS = 2048  # with each choice counted
MAX_INPUTS = 16384  # to embed or to rank
MAX_COPIED_BYTES = 32 << 20  # The engine copies a request's settings for each prompt.
MAX_SCHEMAS = 20_000  # in all of a request's schemas, with each alternative counted
MAX_PROPERTIES = 1000  # of one object

NUMBERS = {
    **dict.fromkeys(("repeat_last_n", "dry_penalty_last_n"), LONGEST_WINDOW),
    **dict.fromkeys(("n_probs", "logprobs", "top_logprobs"), 256),
    "dry_allowed_length": 4096,
}
LENGTHS = {
    **dict.fromkeys(("messages", "input_extra"), 16384),
    **dict.fromkeys(("tools", "lora", "preserved_tokens"), 1024),
    **dict.fromkeys(("response_fields", "grammar_triggers", "reasoning_budget_end_tags"), 256),
    "samplers": 16,
}
SIZES = {  # in bytes of JSON
    **dict.fromkeys(("tools", "response_format", "json_schema"), 2 << 20),
    **dict.fromkeys(("grammar", "logit_bias", "chat_template_kwargs", "tool_choice"), 1 << 20),
    **dict.fromkeys(
        (
            *("stop", "dry_sequence_breakers", "preserved_tokens", "grammar_triggers", "samplers"),
            *("response_fields", "lora", "model", "reasoning_effort", "reasoning_budget_message"),
            *("reasoning_budget_start_tag", "reasoning_budget_end_tag"),
            "reasoning_budget_end_tags",
        ),
        32 << 10,
    ),
}
_TRIGGERS = (0, 1)  # a token and a word; the others are regular expressions


def check_bounds(body: Json, *, prompts: int, inputs: int) -> None:
    """A value of the wrong type is for the engine to refuse."""
    for name in NUMBERS.keys() & body.keys():
        # The engine wraps a negative number that is too large around.
        if isinstance(body[name], int | float):
            _check(abs(body[name]), NUMBERS[name], f'"{name}" is')
    for name in LENGTHS.keys() & body.keys():
        if isinstance(body[name], list | str):  # Samplers may be letters.
            _check(len(body[name]), LENGTHS[name], f'"{name}" has', " entries")
    sizes = {name: len(to_json(body[name])) for name in SIZES.keys() & body.keys()}
    for name, size in sizes.items():
        _check(size, SIZES[name], f'"{name}" has', " bytes")
    _check(prompts, MAX_PROMPTS, "The request has", " prompts and choices")
    _check(inputs, MAX_INPUTS, "The request has", " inputs")
    copied = prompts * sum(sizes.values())
    _check(copied, MAX_COPIED_BYTES, "For all of its prompts, its settings take", " bytes")
    _check_triggers(body.get("grammar_triggers"))
    _check_schemas(body)


def _check_triggers(triggers: object) -> None:
    for trigger in triggers if isinstance(triggers, list) else ():
        if isinstance(trigger, dict) and trigger.get("type") not in _TRIGGERS:
            text = '"grammar_triggers" has a pattern, whose time cannot be bounded.'
            raise InvalidRequest(f"{text} Use words or tokens.")


def _check_schemas(body: Json) -> None:
    count = 0
    for root in (place.schema for place in places_of(body)):
        for schema in itertools.islice(schemas_in(root), MAX_SCHEMAS + 1):
            count += len(alternatives(schema, root)) if is_branching(schema) else 1
            _check(count, MAX_SCHEMAS, "The request's JSON schemas have at least", " parts")
            if isinstance(properties := schema.get("properties"), dict):
                _check(len(properties), MAX_PROPERTIES, "An object's schema has", " properties")
            # The engine copies the rest of the schema for each.
            kinds = schema.get("type")
            if isinstance(kinds, list) and len({*map(str, kinds)}) < len(kinds):
                raise InvalidRequest('A JSON schema repeats a name in its "type". Give each once.')


def _check(value: float, bound: int, subject: str, unit: str = "") -> None:
    if value > bound:
        raise InvalidRequest(f"{subject} over {bound:,}{unit}, which is the limit. Send less.")
