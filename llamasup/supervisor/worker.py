"""One llama-server process with one life. It never restarts."""

import asyncio
import contextlib
import itertools
import shutil
import tempfile
import threading
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import NoReturn

from llamasup.checks.plan import Plan
from llamasup.errors import ServerError
from llamasup.events import Level, Listener, Notice, Progress
from llamasup.process import GuardedProcess
from llamasup.supervisor.comparison import device_in_use, differences
from llamasup.supervisor.diagnosis import Diagnosis, describe_exit, diagnose
from llamasup.supervisor.log import WorkerLog
from llamasup.supervisor.readiness import wait_until_loaded
from llamasup.tasks import first_of

LOAD_STALL_SECONDS = 600  # with neither output nor progress
STOP_SECONDS = 5  # from SIGTERM to SIGKILL
EXIT_SECONDS = 1  # for an exit, and the log's last lines, to follow a closed socket or pipe
REAP_SECONDS = 30  # a killed process may take a while to give back a GPU's memory
_LONGEST_SOCKET_FOLDER = 60  # macOS allows 104 bytes for the whole path
# CORS is the proxy's job, and older binaries show a log line's level only when asked.
_OWN_ARGUMENTS = (("--cors-origins", "localhost"), ("--log-prefix",), ("--log-timestamps",))


class Worker:
    """Start it once, and stop it whatever came of that."""

    def __init__(self, plan: Plan, listener: Listener) -> None:
        self.device = ""  # known once it has started
        self._plan = plan
        self._listener = listener
        self._log = WorkerLog(plan.secrets, listener, self._note_progress)
        self._exited = asyncio.Event()
        self._stopping = False
        self._stall: asyncio.Timeout | None = None
        self._connections: set[asyncio.WriteTransport] = set()
        self._folder = _private_folder()
        self.socket = self._folder / "worker.sock"
        try:
            self._process = GuardedProcess(self._argv(), plan.environment, scratch=self._folder)
        except OSError as error:
            shutil.rmtree(self._folder)
            raise ServerError(f"{plan.argv[0]} could not be started: {error}") from error
        loop = asyncio.get_running_loop()
        # asyncio's own wait does not return while a grandchild holds the pipe.
        threading.Thread(target=self._reap, args=(loop,), daemon=True).start()
        self._reading = loop.create_task(
            loop.connect_read_pipe(lambda: self._log, self._process.output)
        )

    async def start(self) -> None:
        """Return once it can serve, or raise with the cause."""
        try:
            async with asyncio.timeout(LOAD_STALL_SECONDS) as self._stall:
                await first_of(self._load(), self._exited.wait())
        except TimeoutError:
            cause = f"its load made no progress for {LOAD_STALL_SECONDS} s"
            raise self._error(Diagnosis(cause, "Check the disk and the GPU driver.")) from None
        finally:
            self._stall = None
        if self._exited.is_set():
            raise self._error(await self._diagnosis())

    async def watch(self) -> NoReturn:
        """Wait for an exit that nobody asked for, and raise its diagnosis."""
        await self._exited.wait()
        raise self._error(await self._diagnosis(), "died")

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        """A connection for one request. Closing it is what cancels that request."""
        reader, writer = await asyncio.open_unix_connection(self.socket)
        try:
            with self.tracking(writer.transport):
                yield reader, writer
        finally:
            writer.transport.abort()

    @contextlib.contextmanager
    def tracking(self, connection: asyncio.WriteTransport) -> Iterator[None]:
        """Have a stop break this connection: the server would neither answer it nor exit."""
        self._connections.add(connection)
        try:
            yield
        finally:
            self._connections.discard(connection)

    async def why_cut(self) -> str:
        """What to tell a client whose answer broke off. It holds no paths or log lines."""
        if not self._stopping and await _happens(self._exited, EXIT_SECONDS):
            ending = describe_exit(self._process.child.returncode)
            return f"llama-server died before it finished the answer ({ending})."
        if self._stopping:
            return "llamasup was stopped before the answer was finished."
        return "llama-server closed the connection before it finished the answer."

    async def stop(self) -> None:
        """One signal, then SIGKILL. Cancelling this goes straight to the SIGKILL."""
        self._stopping = not self._exited.is_set()
        try:
            for connection in self._connections:
                connection.abort()
            self._process.child.terminate()
            if not await _happens(self._exited, STOP_SECONDS):
                text = f"llama-server did not stop within {STOP_SECONDS} s, so it is killed"
                self._listener(Notice(text, Level.WARNING))
        finally:
            self._process.kill()
            shutil.rmtree(self._folder, ignore_errors=True)
            await _happens(self._exited, REAP_SECONDS)
            await _happens(self._log.ended, EXIT_SECONDS)
            (await self._reading)[0].close()

    def _argv(self) -> list[str]:
        own = (words for words in _OWN_ARGUMENTS if words[0] in self._plan.binary.flags)
        return [*self._plan.argv, "--host", str(self.socket), *itertools.chain(*own)]

    def _reap(self, loop: asyncio.AbstractEventLoop) -> None:
        self._process.child.wait()
        with contextlib.suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(self._exited.set)

    def _show_progress(self, fraction: float) -> None:
        self._note_progress()
        self._listener(Progress("Loading the model", fraction))

    def _note_progress(self) -> None:
        if self._stall and not self._stall.expired():
            self._stall.reschedule(asyncio.get_running_loop().time() + LOAD_STALL_SECONDS)

    async def _load(self) -> None:
        loaded = await wait_until_loaded(self.socket, self._show_progress)
        self._show_progress(1)
        if self._plan.placement.required and loaded.devices == ():
            advice = "Check free GPU memory and any --rpc servers, or add --allow-cpu."
            raise self._error(Diagnosis("it loaded the model on the CPU alone", advice))
        self.device = device_in_use(self._plan, loaded)
        for difference in differences(self._plan, loaded):
            self._listener(Notice(difference, Level.WARNING))

    async def _diagnosis(self) -> Diagnosis:
        await _happens(self._log.ended, EXIT_SECONDS)
        return diagnose(self._process.child.returncode, self._log.tail)

    def _error(self, diagnosis: Diagnosis, what: str = "could not start") -> ServerError:
        return ServerError(diagnosis.report(what, self._plan.argv, self._log.tail))


async def _happens(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


def _private_folder() -> Path:
    """Only we may enter it, so nobody can reach the worker around the proxy."""
    parent = tempfile.gettempdir()
    # --host takes a comma-separated list.
    usable = len(parent.encode()) <= _LONGEST_SOCKET_FOLDER and "," not in parent
    return Path(tempfile.mkdtemp(prefix="llamasup-", dir=parent if usable else "/tmp"))
