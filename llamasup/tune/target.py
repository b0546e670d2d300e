"""The model to tune, with all that the user has set for it on the command line and in a config."""

import dataclasses
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamasup.errors import Fault, InputError
from llamasup.events import Listener
from llamasup.integrations.importers.arguments import key_of, plain_value
from llamasup.models.names import MODEL_FIELDS, look_up, with_stored_models
from llamasup.models.resolve import hub_name
from llamasup.options import roles
from llamasup.options.model import Options, given
from llamasup.options.model_word import Word, classify
from llamasup.options.settings import OF_A_MODEL
from llamasup.plan.config.config import FILE_NAME, Entry, ParsedConfig, read_config
from llamasup.plan.config.document import Document, Keys, read_document
from llamasup.plan.config.tables import Values, read_table
from llamasup.plan.fleet import FleetSpec
from llamasup.plan.planner import plan_fleet
from llamasup.tune.request import Request

Changes = Mapping[str, Any]  # the values of options, by field
Table = dict[str, Any]  # the keys of a model's table, as TOML has them

_NAMING = roles.NAME_THE_MODEL | {"hf_file"}
# These belong to the whole server, or are secrets, or name the model for its clients.
_NEVER_WRITTEN = roles.PROXY | roles.LOG | {"hf_token", "alias", *roles.SECRET_VARIABLES}


class _CommandLine(Document):
    """This stands for the config of a model that has none, so its faults have no place."""

    def fault(self, keys: Keys, text: str) -> Fault:
        return Fault(text)


@dataclass(frozen=True)
class Target:
    name: str
    config: ParsedConfig  # only the models that share the memory, as they are served for tuning
    own: Table  # what the command line adds to the model's table

    def plan(self, changes: Changes, listener: Listener, earlier: FleetSpec | None) -> FleetSpec:
        """Check the model with these changes. `earlier` saves asking the hub again."""
        entries = [
            dataclasses.replace(one, options=one.options.replace(**changes))
            if one.name == self.name
            else one
            for one in self.config.entries
        ]
        return plan_fleet(dataclasses.replace(self.config, entries=entries), listener, earlier)


def find_target(request: Request) -> Target:
    """Find or make the model's table. Raise InputError for any fault of the config."""
    document = _document(request)
    config = read_config(document) if document.table.get("models") else None
    if config:
        config.raise_faults()
    entry = _entry_for(request.options, config) if config else None
    unset: dict[str, Any] = dict.fromkeys(_NAMING if entry else ())
    options = _with_files(request.options.replace(**unset))
    name = entry.name if entry else _new_name(request.options)
    models = dict(document.table.get("models") or {})
    if not entry and name in models:
        raise InputError(
            f"{document.file} has another model as [models.{name}]. Name this one with --alias."
        )
    own = _as_table(options, request.settings)
    kept, own = _without_clashes(name, models.get(name, {}), own, document, bool(request.write))
    models[name] = kept | own
    document = dataclasses.replace(document, table={**document.table, "models": models})
    unwritten = {field: getattr(options, field) for field in ("hf_token", *roles.SECRET_VARIABLES)}
    shared = {field: request.settings[field] for field in request.settings.keys() - OF_A_MODEL}
    config = read_config(document, Values(given(Options(**unwritten)), shared))
    config.raise_faults()
    return Target(name, _for_tuning(config, name), own)


def as_table(changes: Changes) -> Table:
    return {key_of(field): value for field, value in changes.items()}


def _document(request: Request) -> Document:
    """Without --write, the config here is only read for a name, as `run` would ignore it."""
    model, path = request.options.model, request.write or Path(FILE_NAME)
    if isinstance(model, Path) and model.suffix.lower() == ".toml":
        advice = f"Name one of its models, and add --write {model} unless it is ./{FILE_NAME}."
        raise InputError(f"{model} is a config, and tune measures one model. {advice}")
    name = model if isinstance(model, Path) and not model.is_file() else None
    if not (request.write or (name and path.is_file())):
        return _CommandLine({}, Path.cwd())
    document = read_document(path) if path.exists() else Document({}, path.absolute().parent, path)
    if name:
        if _named(request.options, config := read_config(document)):
            return document
        _require_elsewhere(name, config)
    return document if request.write else _CommandLine({}, Path.cwd())


def _require_elsewhere(model: Path, config: ParsedConfig) -> None:
    """Raise InputError if a name that is not the config's is not that of a stored model either."""
    try:
        look_up(model)
    except InputError as error:
        if config.document.table.get("models"):
            config.raise_faults()  # The name may be that of a faulty table.
        names = ", ".join(one.name for one in config.entries) or "none"
        text = f"{model} is not among the models of {config.document.file} ({names}). {error}"
        raise InputError(Fault(text, "model")) from None


def _named(options: Options, config: ParsedConfig) -> Entry | None:
    name = str(options.model)
    return next((one for one in config.entries if name in (one.name, *one.policy.aliases)), None)


def _entry_for(options: Options, config: ParsedConfig) -> Entry | None:
    if entry := _named(options, config):
        return entry
    same = [one for one in config.entries if _source(one.options) == _source(options)]
    if len(same) > 1:
        names = " and ".join(one.name for one in same)
        raise InputError(f"{config.document.file} has this model as {names}. Name one of those.")
    return next(iter(same), None)


def _source(options: Options) -> object:
    """Return what is equal for two ways of naming the same model."""
    options = with_stored_models(options)[0]
    if isinstance(options.model, Path):
        return os.path.realpath(options.model)
    return hub_name(options.model) or options.hf_repo, options.hf_file, options.model_url


def _new_name(options: Options) -> str:
    """Return the name that `run` would serve it by."""
    options = with_stored_models(options)[0]
    stem = options.model.stem if isinstance(options.model, Path) else None
    return next(iter(options.alias or ()), hub_name(options.model) or options.hf_repo) or (
        stem or "model"
    )


def _with_files(options: Options) -> Options:
    """A config takes only some of the names that `run` does, so the others become files."""
    resolved, faults, stored = with_stored_models(options)
    if faults:
        raise InputError(*faults)
    if stored and stored.modelfile:  # Only its full name keeps that.
        options = options.replace(model=stored.name)
    words = filter(None, (getattr(options, field) for field in MODEL_FIELDS))
    return options if Word.NAME in map(classify, words) else resolved


def _as_table(options: Options, settings: Mapping[str, Any]) -> Table:
    table: Table = {}
    for field, value in given(options).items():
        if field == "extra":
            table[field] = {flag: plain_value(words, Path.cwd()) for flag, words in value}
        elif field not in _NEVER_WRITTEN:
            is_a_name = field in MODEL_FIELDS and classify(value) is Word.NAME
            table[key_of(field)] = str(value) if is_a_name else plain_value(value, Path.cwd())
    for field in sorted(OF_A_MODEL & settings.keys()):
        value = settings[field]
        is_on_path = field == "server" and len(value.parts) == 1 and not value.exists()
        key = field.replace("_", "-")
        table[key] = str(value) if is_on_path else plain_value(value, Path.cwd())
    return dict(sorted(table.items(), key=lambda pair: pair[0] != "model"))


def _without_clashes(
    name: str, table: Table, own: Table, document: Document, writes: bool
) -> tuple[Table, Table]:
    """Leave each option in one of the two. The command line wins, but never over a saved value."""
    theirs, ours = (read_table(one, ("models", name), document, []) for one in (table, own))
    table, own = dict(table), dict(own)
    for field in filter(theirs.keys.__contains__, ours.keys):
        key = ours.keys[field][-1]
        if _value(theirs, field) == _value(ours, field):
            del own[key]
        elif writes:
            text = f"{key} has another value on the command line. Keep one of the two."
            raise InputError(document.fault(theirs.keys[field], text))
        else:
            del table[theirs.keys[field][-1]]
    return table, own


def _value(values: Values, field: str) -> object:
    return (values.options | values.settings)[field]


def _for_tuning(config: ParsedConfig, name: str) -> ParsedConfig:
    """Serve on a port and with a key of our own, and keep no conversation of the tuning."""
    private: dict[str, Any] = dict.fromkeys(roles.PROXY | roles.LOG)
    private |= {"port": 0, "api_key": [secrets.token_urlsafe()]}
    own = next(one.policy for one in config.entries if one.name == name)
    # A pinned model leaves room for every other one, and a preloaded one for those like it.
    entries = [
        dataclasses.replace(
            one,
            options=one.options.replace(**private),
            settings=dataclasses.replace(one.settings, keep_cache=0),
        )
        for one in config.entries
        if one.name == name
        or own.pinned
        or one.policy.pinned
        or (own.preload and one.policy.preload)
    ]
    return dataclasses.replace(
        config,
        options=config.options.replace(**private),
        settings=dataclasses.replace(config.settings, control_socket=None, keep_cache=0),
        entries=entries,
        presets=(),
        named_keys=(),
    )
