"""What the reconciler can ask of the fleet."""

from dataclasses import dataclass

from llamasup.errors import ServerError
from llamasup.spec.fleet import ModelSpec
from llamasup.spec.needs import Memory
from llamasup.supervisor.queue import Ticket
from llamasup.supervisor.state import Deployment, Model, Replica, Worker, WorkerState


@dataclass(frozen=True)
class Load:
    """Set memory aside for a new deployment. One that is `staged` waits for its reload."""

    model: Model
    spec: ModelSpec
    needs: list[Memory]
    cache_ram: int
    staged: bool


@dataclass(frozen=True)
class Close:
    """Hold a deployment's new requests back, so that it falls idle."""

    deployment: Deployment
    is_a_swap: bool


@dataclass(frozen=True)
class Reopen:
    deployment: Deployment


@dataclass(frozen=True)
class Unload:
    deployment: Deployment
    reason: str


@dataclass(frozen=True)
class Fail:
    """Unload a deployment that cannot serve, and refuse its model's requests for a while."""

    deployment: Deployment
    error: ServerError


@dataclass(frozen=True)
class Forget:
    """Drop a retired deployment whose workers have exited, or a removed model."""

    subject: Deployment | Model


@dataclass(frozen=True)
class Start:
    replica: Replica


@dataclass(frozen=True)
class Move:
    worker: Worker
    state: WorkerState


@dataclass(frozen=True)
class Kill:
    """End a load that has stalled, and do not retry it."""

    worker: Worker
    cause: str


@dataclass(frozen=True)
class SetScales:
    worker: Worker
    scales: bytes


@dataclass(frozen=True)
class Reject:
    """Give an error to all requests that wait for a model."""

    model: Model
    reason: str


@dataclass(frozen=True)
class Refuse:
    """Stop trying to load a model, since there is no room for it."""

    model: Model
    reason: str


@dataclass(frozen=True)
class Revoke:
    model: Model
    ticket: Ticket
    reason: str


@dataclass(frozen=True)
class Swap:
    """Stage a model again, this time after its old deployment is gone."""

    model: Model


@dataclass(frozen=True)
class Prove:
    """Note that a model of the reload has loaded."""

    model: Model


@dataclass(frozen=True)
class Commit:
    """Put the reload into effect."""


@dataclass(frozen=True)
class Abort:
    """Abandon the reload, because of this model."""

    model: Model
    error: ServerError


Action = (
    Load | Close | Reopen | Unload | Fail | Forget
    | Start | Move | Kill | SetScales
    | Reject | Refuse | Revoke
    | Swap | Prove | Commit | Abort
)  # fmt: skip
