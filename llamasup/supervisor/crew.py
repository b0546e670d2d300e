"""The replicas of one load of a model, which start and stop together."""

import asyncio
from collections.abc import Callable, Sequence

from llamasup.errors import ServerError
from llamasup.events import Level, Listener, Notice
from llamasup.spec.access import tools_in
from llamasup.spec.budget import total
from llamasup.spec.needs import Memory
from llamasup.spec.worker import WorkerSpec
from llamasup.supervisor.affinity import Affinity
from llamasup.supervisor.replica import Replica
from llamasup.system.tasks import all_of


class Crew:
    def __init__(
        self,
        specs: Sequence[WorkerSpec],
        needs: Sequence[Memory],
        cache_ram: int,
        listener: Listener,
        on_change: Callable[[], None],
    ) -> None:
        self._listener = listener
        self._on_change = on_change
        self._lost: set[Replica] = set()
        self.replicas = [
            Replica(spec, its_needs, cache_ram, listener, self._changed)
            for spec, its_needs in zip(specs, needs, strict=True)
        ]
        self.affinity = Affinity(self.replicas)

    @property
    def holds(self) -> Memory:
        return total(replica.holds for replica in self.replicas)

    @property
    def is_idle(self) -> bool:
        return not any(replica.users for replica in self.replicas)

    @property
    def is_serving(self) -> bool:
        return any(replica.gate.is_serving for replica in self.replicas)

    @property
    def failure(self) -> ServerError | None:
        """Once we have given up on all of them."""
        failures = [replica.failure for replica in self.replicas]
        return failures[0] if all(failures) else None

    def inherit_adapter_scales(self, earlier: "Crew") -> None:
        old, new = earlier.replicas[0], self.replicas[0].spec.options
        if (new.lora, new.lora_scaled) == (old.spec.options.lora, old.spec.options.lora_scaled):
            for replica in self.replicas:
                replica.adapter_scales = old.adapter_scales

    async def share_adapter_scales(self, source: Replica) -> None:
        """A client has set them on one replica, and means the model."""
        others = [replica for replica in self.replicas if replica is not source]
        for replica in others:
            replica.adapter_scales = source.adapter_scales
        await all_of(*(replica.set_adapter_scales() for replica in others))

    async def start(self) -> None:
        await all_of(*(replica.start() for replica in self.replicas))

    async def save_prompts(self) -> None:
        await all_of(*(replica.save_prompts() for replica in self.replicas))

    def dismiss(self) -> None:
        """Kill the workers that have nothing to put away. Left to exit, one can take a second."""
        for replica in self.replicas:
            options = replica.spec.options
            if replica.worker and not (tools_in(options) or options.lookup_cache_dynamic):
                replica.worker.kill()

    async def stop(self) -> None:
        await asyncio.gather(*(replica.stop() for replica in self.replicas))

    def _changed(self) -> None:
        for index, replica in enumerate(self.replicas):
            if replica.failure and replica not in self._lost and not self.failure:
                self._lost.add(replica)
                text = f"Replica {index} is down until the next reload. {replica.failure}"
                self._listener(Notice(text, Level.ERROR))
        self._on_change()
