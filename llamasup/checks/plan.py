"""From what the user asked for to a launch that is known to be just that."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llamasup.binary import environment
from llamasup.binary.locate import Binary, describe, find_server, obtain_server
from llamasup.checks.access import Access, check_access
from llamasup.checks.architecture import model_faults, model_warnings
from llamasup.checks.devices import NAME_DEVICES, Placement, place
from llamasup.checks.doctor import Severity, limits, stray_inputs
from llamasup.checks.files import file_faults, without_byte_order_marks
from llamasup.checks.parser import parser_faults
from llamasup.errors import InputError, ServerError
from llamasup.events import Level, Listener, Notice
from llamasup.models.gguf import Header, read_header
from llamasup.models.resolve import fetch_models
from llamasup.options.flags import Flags
from llamasup.options.generated import PINNED
from llamasup.options.model import Options
from llamasup.options.render import render
from llamasup.options.roles import SECRET_VARIABLES
from llamasup.options.rules import rule_faults, rule_warnings
from llamasup.options.settings import Settings
from llamasup.options.words import NO_MODEL, parse_words

SHORTEST_SECRET = 8  # shorter strings of a secret setting are words such as "stdio"


@dataclass(frozen=True)
class Plan:
    options: Options  # with every model a local file
    settings: Settings
    model: Path
    header: Header
    binary: Binary
    argv: tuple[str, ...]
    environment: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)  # to be kept out of the worker's log
    placement: Placement
    access: Access


def plan_command(words: Sequence[str], listener: Listener) -> Plan:
    """Check a command line, building the pinned server first if there is no other."""
    # A first reading finds --server. And nobody should wait for a build to learn of a typo.
    pinned = Flags(PINNED.values())
    line = parse_words(words, pinned)
    if find_server(line.settings.server) is None:
        _raise([*line.faults, *_local_faults(line.options, pinned)[1]])
    binary = describe(obtain_server(line.settings.server, listener))
    line = parse_words(words, binary.flags)
    return make_plan(line.options, binary, line.settings, listener, line.faults)


def make_plan(
    options: Options,
    binary: Binary,
    settings: Settings,
    listener: Listener,
    earlier_faults: Sequence[str] = (),
) -> Plan:
    """Run every check, then fetch the models. Raises InputError with all the faults at once."""
    secret_variables = {
        variable: secret.get_secret_value()
        for name, variable in SECRET_VARIABLES.items()
        if (secret := getattr(options, name))
    }
    variables = environment.server_environment(binary.variables) | secret_variables
    access, access_faults = check_access(options, settings.allowed_hosts)
    if (
        settings.keep_cache
        and options.cache_idle_slots is None
        and "--no-cache-idle-slots" in binary.flags
    ):
        # Otherwise each request moves the other slots to a memory that cannot be saved.
        options = options.replace(cache_idle_slots=False)
    sound, local_faults = _local_faults(options, binary.flags)
    if settings.keep_cache and (options.lora or options.lora_scaled):
        local_faults.append(
            "--keep-cache cannot tell with which adapter scales a cache was made. "
            "Leave it out, or merge the adapter into the model."
        )
    arguments, help_faults = render(sound, binary.flags)
    faults = [*earlier_faults, *help_faults, *local_faults, *access_faults]
    if not (options.model or options.hf_repo or options.model_url or earlier_faults):
        faults.append(NO_MODEL)

    placement, missing_gpu = Placement(), None
    try:
        placement = place(options, binary, settings.allow_cpu)
    except InputError as error:
        faults += error.faults
    except ServerError as error:
        missing_gpu = error  # wrong input comes first, as no retry can mend it
    # The dry run would repeat a known fault, and would not know remote or missing devices.
    at_fault = {fault.split()[0] for fault in faults}
    unknowable = NAME_DEVICES if options.rpc or missing_gpu else ()
    arguments = [
        one for one in arguments if one.words[0] not in at_fault and one.option not in unknowable
    ]
    _raise(faults + parser_faults(binary.path, arguments, variables))
    if missing_gpu:
        raise missing_gpu

    # Downloads come last, so that a typo costs none. What they bring is checked in turn.
    fetched = fetch_models(sound, listener)
    arguments, faults = render(fetched, binary.flags)
    if fetched != sound:
        faults += _local_faults(fetched, binary.flags)[1]
    _raise(faults)
    assert isinstance(fetched.model, Path)
    header = read_header(fetched.model)
    for warning in (
        *_warnings(fetched, binary, placement, access),
        *model_warnings(fetched, header),
    ):
        listener(Notice(warning, Level.WARNING))
    words = [word for argument in arguments for word in argument.words]
    return Plan(
        options=fetched,
        settings=settings,
        model=fetched.model.absolute(),
        header=header,
        binary=binary,
        argv=(str(binary.path), *words, *_verbosity(options)),
        environment=variables,
        secrets=tuple(part for text in secret_variables.values() for part in _secret_parts(text)),
        placement=placement,
        access=access,
    )


def _raise(faults: Sequence[str]) -> None:
    if faults:
        raise InputError(*faults)


def _local_faults(options: Options, flags: Flags) -> tuple[Options, list[str]]:
    """The faults that need no binary, and the options without the files that are at fault."""
    by_field = file_faults(options)
    faults = [
        *rule_faults(options, flags),
        *(fault for some in by_field.values() for fault in some),
    ]
    unset: dict[str, Any] = dict.fromkeys(by_field)
    sound = without_byte_order_marks(options.replace(**unset))
    if isinstance(sound.model, Path):
        faults += model_faults(sound, read_header(sound.model))
    return sound, faults


def _verbosity(options: Options) -> list[str]:
    """The worker is asked for more than its default, never for less: we diagnose from its log."""
    if options.verbose:
        return ["--verbose"]
    more = options.verbosity is not None and options.verbosity > Level.INFO
    return ["--verbosity", str(options.verbosity)] if more else []


def _secret_parts(json_text: str) -> list[str]:
    strings = re.finditer(r'("(?:[^"\\]|\\.)*")(\s*:)?', json_text)
    values = [json.loads(string[1]) for string in strings if not string[2]]
    return sorted((text for text in values if len(text) >= SHORTEST_SECRET), key=len, reverse=True)


def _warnings(
    options: Options, binary: Binary, placement: Placement, access: Access
) -> Iterator[str]:
    for finding in stray_inputs(binary):
        yield finding.text if finding.severity is Severity.NOTE else f"{finding.text} {finding.fix}"
    if limits(binary):
        yield "This is not the pinned build, so some features are limited; see `llamasup doctor`."
    if placement.warning:
        yield placement.warning
    if access.open_hosts and not access.keys:
        yield f"Anyone who can reach {access.open_hosts[0]} can use the model. Set LLAMA_API_KEY."
    yield from rule_warnings(options)
    if options.ui and binary.manifest and not options.path:
        yield "--ui has no page to show: the pinned build has none. Serve one with --path."
