"""Putting imported models through the checks of `llamasup check`, short of a download.

An option that the checks refuse is left out. One that names a missing file or device stays, since
the fault is then this machine's and only the user can mend it.
"""

from collections.abc import Sequence

from llamasup.errors import Fault, InputError, LlamasupError
from llamasup.integrations.importers.arguments import key_of
from llamasup.integrations.importers.result import Imported, Note, Table
from llamasup.options import roles
from llamasup.options.generated import PINNED
from llamasup.options.model import given
from llamasup.options.rules import rule_faults
from llamasup.plan.checks.devices import NAME_DEVICES
from llamasup.plan.checks.files import file_faults
from llamasup.plan.config.config import Entry, read_config
from llamasup.plan.config.document import Document
from llamasup.plan.worker_spec import check_options, complete

_ON_THE_CPU = "allow-cpu was added, as it asks for a GPU and its llama-server is a CPU build."


def verify_models(result: Imported) -> None:
    for name, table in result.models.items():
        while _mend(result, name, table):
            pass


def _mend(result: Imported, name: str, table: Table) -> bool:
    """Mend one fault and return True, or note those that remain and return False."""
    entry = read_config(Document({"models": {"model": table}}, result.folder)).entries[0]
    by_field = file_faults(entry.options)
    of_files = [fault for some in by_field.values() for fault in some]
    faults = [fault for fault in _faults(result, entry) if fault not in of_files]
    for fault in faults:
        if "allow_cpu" in fault.related and not table.get("allow-cpu"):
            table["allow-cpu"] = True
            result.note(Note.CHANGED, name, _ON_THE_CPU)
            return True
        if fault.option not in (*roles.NAME_THE_MODEL, *NAME_DEVICES) and _remove(table, fault):
            result.leave_out(name, fault)
            return True
    for fault in (*of_files, *faults):
        result.note(Note.TO_FIX, name, fault)
    return False


def _faults(result: Imported, entry: Entry) -> Sequence[Fault]:
    options, env = entry.options, entry.policy.env[0]
    try:
        if (binary := result.servers.binary(entry.settings.server, env)) is None:
            return rule_faults(options, result.servers.flags(None, env))
        checked = check_options(options, binary, entry.settings, (), env)
        if not isinstance(options.model, str) and roles.DOWNLOAD.isdisjoint(given(options)):
            complete(checked, lambda _: None, None)
    except LlamasupError as error:
        return error.faults if isinstance(error, InputError) else [Fault(str(error))]
    return ()


def _remove(table: Table, fault: Fault) -> bool:
    if fault.option in PINNED:
        return table.pop(key_of(fault.option), None) is not None
    return table.get("extra", {}).pop(fault.option, None) is not None
