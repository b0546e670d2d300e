"""One llama-server process with one life. It never restarts."""

import asyncio
import contextlib
import dataclasses
import shutil
import tempfile
import threading
import time
from pathlib import Path

import psutil

from llamasup.events import Cause, Level, Listener, Notice, Progress
from llamasup.spec.needs import DEFAULT_CACHE_RAM, wants_a_cache_size
from llamasup.spec.worker import WorkerSpec
from llamasup.supervisor import remote
from llamasup.supervisor.comparison import device_in_use, differences, dropped_sampling
from llamasup.supervisor.diagnosis import Diagnosis, WorkerError, describe_exit, diagnose
from llamasup.supervisor.link import Link
from llamasup.supervisor.log import WorkerLog
from llamasup.supervisor.readiness import Loaded, wait_until_loaded
from llamasup.system import machine
from llamasup.system.process import GuardedProcess
from llamasup.system.tasks import first_of

LOAD_STALL_SECONDS = 600  # with neither output nor progress
STOP_SECONDS = 5  # from SIGTERM to SIGKILL
EXIT_SECONDS = 1  # for an exit, and the log's last lines, to follow a closed socket or pipe
REAP_SECONDS = 30  # a killed process may take a while to give back a GPU's memory
_LONGEST_SOCKET_FOLDER = 60  # macOS allows 104 bytes for the whole path
_NOT_STARTED = "could not start"


class Worker:
    """Start it once, and stop it whatever came of that."""

    def __init__(
        self, spec: WorkerSpec, listener: Listener, cache_ram: int, cache_root: Path | None
    ) -> None:
        """`cache_ram` is in bytes, and counts unless the plan has its own.

        With a `cache_root`, it can save its slots to a folder on that disk.
        """
        self.spec = spec
        self.device, self.slots = "", 0  # known once it has started
        self.loaded: Loaded | None = None
        self.is_saving = False
        self._listener = listener
        self._born = time.monotonic()
        self._log = WorkerLog(spec, listener, self._note_progress)
        self._exited = asyncio.Event()  # the process is gone
        self._ended = asyncio.Event()  # or is about to be: it is being stopped or killed
        self._stopped = False
        self._verdict: Diagnosis | None = None  # why we killed it
        self._stall: asyncio.Timeout | None = None
        self._folders: list[Path] = []
        self.note_out_of_memory_kills()
        self.slot_folder = spec.options.slot_save_path
        try:
            self._socket_file = self._private_folder(_socket_parent()) / "worker.sock"
            if cache_root and not self.slot_folder:
                with contextlib.suppress(OSError):  # a full disk must not stop the start
                    self.slot_folder = self._private_folder(cache_root)
            self.argv = self._argv(cache_ram)
            self._process = GuardedProcess(self.argv, spec.environment, self._folders)
        except OSError as error:
            self._remove_folders()
            advice = "Check the binary, the free disk space and the process limit."
            raise self._error(Diagnosis(str(error), advice), _NOT_STARTED) from error
        advice = "Stop llamasup, not its worker."
        self.link = Link(
            self._socket_file,
            lambda: self.condemn("it stopped listening", advice),
            reuses=spec.binary.manifest is not None,
        )
        loop = asyncio.get_running_loop()
        # asyncio's own wait does not return while a grandchild holds the pipe.
        threading.Thread(target=self._reap, args=(loop,), daemon=True).start()
        self._reading = loop.create_task(
            loop.connect_read_pipe(lambda: self._log, self._process.output)
        )

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    @property
    def pid(self) -> int:
        return self._process.child.pid

    @property
    def lifetime(self) -> float:
        return time.monotonic() - self._born

    async def start(self) -> None:
        """Return once it can serve, or raise with the cause."""
        try:
            async with asyncio.timeout(LOAD_STALL_SECONDS) as self._stall:
                await first_of(self._load(), self.end())
        except TimeoutError:
            cause = f"its load made no progress for {LOAD_STALL_SECONDS} s"
            self.condemn(cause, "Check the disk and the GPU driver.")
        finally:
            self._stall = None
        await self.raise_if_ended()

    async def raise_if_ended(self) -> None:
        """For as long as it has not served anyone."""
        if self.has_ended and (failure := await self.failure(_NOT_STARTED)):
            raise failure

    async def end(self) -> None:
        await self._ended.wait()

    async def failure(self, what: str = "died") -> WorkerError | None:
        """Why it ended; None if we stopped it."""
        if self._stopped:
            return None
        if self.spec.options.rpc:  # the cause is more likely there than in anything that it said
            await _happens(self._exited, REAP_SECONDS)
            if found := await remote.trouble(self.spec.options.rpc):
                kind = self._verdict.kind if self._verdict else found.kind
                return self._error(dataclasses.replace(found, kind=kind), what)
        if self._verdict:
            return self._error(self._verdict, what)
        out_of_memory = machine.out_of_memory_kills() > self._out_of_memory_kills
        await _happens(self._log.ended, EXIT_SECONDS)
        status, log = self._process.child.returncode, self._log.tail
        return self._error(diagnose(status, log, out_of_memory, served=what != _NOT_STARTED), what)

    async def death(self) -> str | None:
        """After a broken connection: how it died, in words for a client. None if it did not."""
        if not await _happens(self._ended, EXIT_SECONDS) or self._stopped:
            return None
        return (
            self._verdict.cause if self._verdict else describe_exit(self._process.child.returncode)
        )

    def condemn(self, cause: str, next_step: str, kind: Cause = Cause.CRASH) -> None:
        if not self.has_ended:
            self._verdict = Diagnosis(cause, next_step, kind=kind)
            self._end()
            self._process.kill()

    async def stop(self) -> None:
        """One signal, then SIGKILL. Cancelling this goes straight to the SIGKILL."""
        try:
            if not self.has_ended:
                self._stopped = True
                self._end()
                self._process.child.terminate()
                if not await _happens(self._exited, STOP_SECONDS):
                    text = f"llama-server did not stop within {STOP_SECONDS} s, so it is killed"
                    self._listener(Notice(text, Level.WARNING))
            elif self._stopped:  # by another caller, whose signal should have its time
                await _happens(self._exited, STOP_SECONDS + EXIT_SECONDS)
        finally:
            self._process.kill()
            self._remove_folders()
            await _happens(self._exited, REAP_SECONDS)
            await _happens(self._log.ended, EXIT_SECONDS)
            (await asyncio.shield(self._reading))[0].close()

    def kill(self) -> None:
        """So that `stop` has nothing to wait for."""
        self._stopped |= not self.has_ended
        self._end()
        self._process.kill()

    def cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error, OSError):
            return float(sum(psutil.Process(self.pid).cpu_times()[:2]))
        return 0

    def note_out_of_memory_kills(self) -> None:
        """While it lives, the kernel's kills were of other processes."""
        self._out_of_memory_kills = machine.out_of_memory_kills()

    def _argv(self, cache_ram: int) -> list[str]:
        # CORS is the proxy's job, and older binaries show a log line's level only when asked.
        own = [["--cors-origins", "localhost"], ["--log-prefix"], ["--log-timestamps"]]
        if not self.spec.options.metrics:
            own += [["--metrics"]]
        if wants_a_cache_size(self.spec) and cache_ram < DEFAULT_CACHE_RAM:
            own += [["--cache-ram", str(cache_ram >> 20)]]
            if not cache_ram >> 20 and self.spec.options.cache_idle_slots is None:
                own += [["--no-cache-idle-slots"]]  # or it would warn that it has no cache for them
        if self.slot_folder != self.spec.options.slot_save_path:
            own += [["--slot-save-path", str(self.slot_folder)]]
        words = [word for use in own if use[0] in self.spec.binary.flags for word in use]
        return [*self.spec.argv, "--host", str(self._socket_file), *words]

    def _private_folder(self, parent: Path) -> Path:
        """Only we may enter it, so nobody can reach the worker around the proxy."""
        self._folders.append(Path(tempfile.mkdtemp(prefix="llamasup-", dir=parent)))
        return self._folders[-1]

    def _remove_folders(self) -> None:
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _end(self) -> None:
        self._ended.set()
        self.link.close()

    def _reap(self, loop: asyncio.AbstractEventLoop) -> None:
        self._process.child.wait()
        with contextlib.suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(self._note_exit)

    def _note_exit(self) -> None:
        self._exited.set()
        self._log.read_to_the_end()
        self._ended.set()
        self.link.refuse_more()  # answers that it finished may still be on their way

    def _show_progress(self, fraction: float) -> None:
        self._note_progress()
        self._listener(Progress("Loading the model", fraction))

    def _note_progress(self) -> None:
        if self._stall and not self._stall.expired():
            self._stall.reschedule(asyncio.get_running_loop().time() + LOAD_STALL_SECONDS)

    async def _load(self) -> None:
        self.loaded = loaded = await wait_until_loaded(self.link, self._show_progress)
        self._show_progress(1)
        if self._log.missed_a_peer:  # it would go on without that one, and report itself healthy
            self.condemn("it could not reach an RPC worker", "Check those that --rpc names.")
            return
        if self.spec.placement.required and loaded.devices == ():
            advice = "Check the devices' free memory, or add --allow-cpu."
            self.condemn("it loaded the model on the CPU alone", advice)
            return
        self.device, self.slots = device_in_use(self.spec, loaded), loaded.slots or 1
        dropped = await dropped_sampling(self.spec, self.link)
        for difference in (*differences(self.spec, loaded), *dropped):
            self._listener(Notice(difference, Level.WARNING))

    def _error(self, diagnosis: Diagnosis, what: str) -> WorkerError:
        return WorkerError(what, diagnosis, self.spec.argv, self._log.tail)


async def _happens(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


def _socket_parent() -> Path:
    parent = tempfile.gettempdir()
    # --host takes a comma-separated list.
    usable = len(parent.encode()) <= _LONGEST_SOCKET_FOLDER and "," not in parent
    return Path(parent if usable else "/tmp")
