"""--keep-cache for a llama-server without --prompt-store: one conversation for each slot.

Any trouble means a cold start.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llamasup.events import Level, Listener, Notice
from llamasup.supervisor.prompts.slot_files import SlotFiles
from llamasup.supervisor.worker.assignment import Use
from llamasup.supervisor.worker.connection import NotSent
from llamasup.supervisor.worker.pool import Refused
from llamasup.supervisor.worker.process import WorkerProcess

IDLE_SECONDS = 1.0
SLOT_SECONDS = 120  # to write or read one slot


class SlotCache:
    """One worker's slots, and their files."""

    def __init__(
        self, use: Use, process: WorkerProcess, store: SlotFiles, listener: Listener
    ) -> None:
        assert process.slot_owners is not None
        self._owners = process.slot_owners
        self._use = use
        self._process = process
        self._store = store
        self._listener = listener
        self._slot_count = 0
        self._saved: dict[int, object] = {}  # each slot as it looked when its file was made
        self._saved_use = use.used_at  # the last use that a save of all slots has covered
        self._saving = asyncio.Lock()

    async def restore(self, slot_count: int) -> None:
        self._slot_count = slot_count
        with self._survivable("restored"):
            await asyncio.to_thread(self._store.open)
        for slot in range(self._slot_count):
            for path in self._store.files(slot)[:1]:
                if not (owner := self._store.owner_of(path, self._owners.owners)):
                    continue
                self._owners.note_restored(slot, owner)
                with self._survivable("restored"), self._staged() as staged:
                    try:
                        if not await asyncio.to_thread(self._store.is_whole, path):
                            raise OSError("its checksum is wrong")
                        staged.symlink_to(path)
                        await self._act("restore", slot, staged)
                    except NotSent:
                        raise  # it never saw this file
                    except OSError:
                        path.unlink(missing_ok=True)  # or it might kill every worker
                        raise
        with self._survivable("restored"):
            self._saved = await self._slots()

    async def save_when_idle(self) -> None:
        """Save after each spell of requests, and before the server would fall asleep."""
        sleep = self._process.spec.options.sleep_idle_seconds or -1
        quiet = min(IDLE_SECONDS, sleep / 3) if sleep > 0 else IDLE_SECONDS
        while True:
            await asyncio.sleep(quiet / 2)
            is_quiet = asyncio.get_running_loop().time() - self._use.used_at >= quiet
            if is_quiet and self._use.is_idle:
                await self.save()

    async def save(self) -> None:
        """Save the idle slots that changed. With no request since the last save, ask nothing."""
        if self._use.is_superseded:
            return  # It would overwrite its successor's files.
        async with self._saving:
            idle = self._use.is_idle
            if (idle and self._saved_use == self._use.used_at) or self._process.has_ended:
                return
            if idle:
                self._saved_use = self._use.used_at
            with self._survivable("saved"):
                for slot, state in (await self._changed_slots(idle)).items():
                    with self._survivable("saved"):
                        await self._save(slot)
                        self._saved[slot] = state

    async def _changed_slots(self, idle: bool) -> dict[int, object]:
        if (await self._process.pool.request_json("/props", SLOT_SECONDS)).get("is_sleeping"):
            return {}  # its slots are empty, and asking for them would wake it
        if slots := await self._slots():
            free = {slot: state for slot, state in slots.items() if not state["is_processing"]}
            return {slot: state for slot, state in free.items() if state != self._saved.get(slot)}
        return dict.fromkeys(range(self._slot_count)) if idle else {}

    async def _save(self, slot: int) -> None:
        with self._staged() as staged:
            owner = self._owners.sole_owner(slot)
            result = await self._act("save", slot, staged)
            # Another owner's request may have reached the slot before the save did.
            if not (result["n_saved"] and owner and owner == self._owners.sole_owner(slot)):
                self._store.forget(slot)
            elif staged.stat().st_size != result["n_written"]:
                raise OSError("the disk is full")
            else:
                await asyncio.to_thread(self._store.put, slot, staged, owner)

    async def _slots(self) -> dict[int, Any]:
        """Return each slot's state, or nothing where /slots is off."""
        try:
            slots = await self._process.pool.request_json("/slots", SLOT_SECONDS)
        except Refused:
            return {}
        return {slot["id"]: slot for slot in slots}

    async def _act(self, action: str, slot: int, file: Path) -> Any:
        self._process.is_saving = True
        try:
            path = f"/slots/{slot}?action={action}"
            return await self._process.pool.request_json(
                path, SLOT_SECONDS, {"filename": file.name}
            )
        finally:
            self._process.is_saving = False

    @contextlib.contextmanager
    def _staged(self) -> Iterator[Path]:
        """Give a name in the only folder where the server reads and writes slots."""
        assert self._process.slot_folder is not None
        path = self._process.slot_folder / f"llamasup-{secrets.token_hex(8)}"
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _survivable(self, done: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Even a malformed answer must cost only the cache.
            text = f"A prompt cache was not {done}: {str(error) or repr(error)}"
            self._listener(Notice(text, Level.WARNING))
