"""The real fleet, queue and reconciler, with make-believe workers and a clock that never waits."""

import asyncio
import selectors
from types import SimpleNamespace

from llamasup.errors import ServerError
from llamasup.events import Cause
from llamasup.options.model import Options
from llamasup.options.settings import Settings
from llamasup.spec.config.policy import Policy
from llamasup.spec.fleet import FleetSpec, ModelSpec
from llamasup.spec.needs import Memory
from llamasup.supervisor.diagnosis import Diagnosis, WorkerError
from llamasup.supervisor.fleet import Fleet
from llamasup.supervisor.queue import QUARANTINE_DEATHS, Ticket, Unavailable

SLOTS = 2
KILLED = Diagnosis("killed", "", is_transient=True, kind=Cause.KILLED)


class FakeClockLoop(asyncio.SelectorEventLoop):
    """Instead of sleeping until its next timer, it sets its clock forward."""

    def __init__(self):
        self._now = 0.0
        super().__init__(selector := selectors.SelectSelector())
        selector.select = self._skip

    def time(self):
        return self._now

    def _skip(self, seconds):
        assert seconds is not None and self._now < 20_000, "something waits for ever"
        self._now += seconds
        return []


def simulate(coroutine):
    with asyncio.Runner(loop_factory=FakeClockLoop) as runner:
        return runner.run(coroutine)


def model(name, size=1, *, version=0, load="works", **policy):
    """`load` is "works", "fails", "sticks", or "crowds", which fails beside another worker."""
    worker = SimpleNamespace(
        argv=(name, size, version, load),
        options=Options(),
        settings=Settings(),
        binary=SimpleNamespace(flags=()),
        placement=SimpleNamespace(gpus=()),
        environment={},
        weights={},
        files=(),
        adapters=(),
    )
    count = policy.get("replicas", 1)
    return ModelSpec(name, Policy(**policy), (worker,) * count, (Memory(host=size),) * count)


def config(*models, memory=None, **settings):
    settings = Settings(memory={"host": memory} if memory else {}, **settings)
    return FleetSpec(models, Options(), settings, SimpleNamespace(keys=(), hosts=(), port=0))


class FakeRunner:
    slots, pid, device, needs, obstacle, is_stale = SLOTS, 1, "", None, None, False

    def __init__(self, world, worker):
        self.name, self.size, self.version, self._load = worker.replica.spec.argv
        self.weights, self.listing = {}, {}
        self.spawned_at = self.active_at = worker.since
        self.ended, self.requests, self.is_ready = asyncio.Event(), [], False
        self.worker, self._world, self._diagnosis = worker, world, None
        self._is_crowded = any(one.name == self.name for one in world.processes)
        world.add(self)

    @property
    def has_ended(self):
        return self.ended.is_set()

    async def start(self):
        if self._load == "fails":
            self.die(Diagnosis("damaged", "", is_lasting=True))
        elif self._load == "crowds" and self._is_crowded:
            self.die(Diagnosis("no memory", "", kind=Cause.OUT_OF_MEMORY))
        if await self.ends_within(90 if self._load == "sticks" else 2):
            raise await self.diagnose()
        if self._load == "sticks":
            raise WorkerError("stalled", Diagnosis("no progress", ""), (), ())
        self.is_ready = True

    async def ends_within(self, seconds):
        try:
            return await asyncio.wait_for(self.ended.wait(), seconds)
        except TimeoutError:
            return False

    def die(self, diagnosis=KILLED):
        self._diagnosis = self._diagnosis or diagnosis
        self.ended.set()

    def give_up(self, cause):
        self.die(Diagnosis(cause, "", is_lasting=True))

    async def watch(self):
        await self.ended.wait()

    async def diagnose(self):
        return WorkerError("died", self._diagnosis, (), ())

    async def save_prompts(self):
        await asyncio.sleep(0.3)

    async def stop(self, *, gently):
        if self.requests and not (self.has_ended or gently):
            self._world.violations.append(f"{self.name} was stopped under a request")
        self.ended.set()
        await asyncio.sleep(0.2)
        self._world.processes = [one for one in self._world.processes if one is not self]


class World:
    """A running fleet. It notes every broken promise, and fails on those when it is left."""

    def __init__(self, spec, uptime=0):
        self._uptime = uptime
        self.processes, self.starts, self.violations, self.events = [], [], [], []
        self.fleet = Fleet(spec, self.events.append, lambda worker, *_: FakeRunner(self, worker))
        self.now = self.fleet.now

    async def __aenter__(self):
        await self.fleet.start()
        await asyncio.sleep(self._uptime)
        return self

    async def __aexit__(self, kind, *_):
        await self.fleet.stop()
        if kind is None:
            try:
                await self.fleet.watch()
            except ServerError as error:
                assert str(error) == "The server was stopped."
            assert (self.violations, self.processes) == ([], []), self.violations

    def add(self, process):
        self.processes.append(process)
        self.starts.append(process.name)
        replica = process.worker.replica
        if replica.deployment.has_loaded or replica.restarts.failures:
            return  # A restart takes memory that was granted under earlier limits.
        limits = self.fleet.state.target.limits
        names = {one.name for one in self.processes}
        used = {"host": sum(one.size for one in self.processes), "models": len(names)}
        if over := [name for name in limits if used[name] > limits[name]]:
            self.violations.append(f"loading {process.name} exceeded the limit on {over}")

    async def ask(self, name, seconds=1, *, is_poison=False, reads=True):
        """Return the version that answered, or the error's text."""
        fleet, model, ticket = self.fleet, self.fleet.models[name], Ticket(1, is_read_only=False)
        fleet.submit(model, ticket)
        try:
            for _ in range(QUARANTINE_DEATHS + 1):
                worker = await ticket.lease()
                if await self._run(model, ticket, seconds, is_poison, reads):
                    fleet.note_success(worker)
                    return worker.runner.version
                if ticket.deaths < QUARANTINE_DEATHS:
                    fleet.retry(model, ticket, after_a_death=True)
            fleet.blame(worker, name)
            return "it may be the cause"
        except Unavailable as error:
            return str(error)
        finally:
            fleet.release(model, ticket)

    async def _run(self, model, ticket, seconds, is_poison, reads):
        runner = ticket.worker.runner
        runner.requests.append(ticket)
        in_slots = [one for one in runner.requests if not one.has_lagged]
        if not runner.is_ready or len(in_slots) > SLOTS:
            self.violations.append(f"{runner.name} got a request that it cannot take")
        if len(runner.requests) > 1 and any(one.is_quarantined for one in runner.requests):
            self.violations.append(f"a quarantined request for {runner.name} was not alone")
        ticket.on_revoked = lambda: runner.requests.remove(ticket)
        try:
            self.fleet.set_stalled(model, ticket, not reads)
            died = await runner.ends_within(seconds)
            if ticket.error:
                raise ticket.error
            if is_poison:
                runner.die()
            return not (died or is_poison)
        finally:
            if not ticket.error:
                runner.requests.remove(ticket)

    async def reload(self, spec):
        async with self.fleet.turn_to_reload():
            return await self.fleet.reload(spec)

    def loaded(self):
        return "".join(sorted(one.name for one in self.processes))
