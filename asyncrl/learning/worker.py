"""The calls by which a learner is operated. See docs/worker.md."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
from anyio.abc import TaskGroup

from asyncrl.arrays import Array
from asyncrl.errors import SettingsError, UsageError, require_int
from asyncrl.files import PathLike
from asyncrl.learning.broadcast import WeightReceiver
from asyncrl.learning.config import LearnerConfig
from asyncrl.wire.addresses import host_of
from asyncrl.wire.stream import WeightServer, new_address
from asyncrl.wire.weights import PolicyState

if TYPE_CHECKING:
    from asyncrl.learning.trainee import Trainee


class PolicyWorker:
    """What a learner answers, between its updates. `trainer.learner` passes these calls on."""

    _trainee: "Trainee"
    _group: TaskGroup
    _published: PolicyState

    def __init__(self, config: LearnerConfig) -> None:
        self._config = config
        self._resources = ExitStack()
        self._rank, self._ranks = (config.seat.rank, config.seat.size) if config.seat else (0, 1)
        self._stream: tuple[str, WeightServer] | None = None
        self._collective: WeightReceiver | None = None
        self._collective_turn = anyio.Lock()

    async def is_alive(self) -> bool:
        """Whether it can still train."""
        return True

    async def shutdown(self) -> bool:
        """End the learners, with their sockets and groups. True once they are gone."""
        if self._collective is not None:
            self._collective.close()
        return True

    async def finish_training(self) -> None:
        """Free what only training needs: the optimiser's state, and any replay buffer."""
        self._trainee.finish()

    async def get_gpu_info(self) -> dict[str, Any]:
        gauge = self._trainee.gauge
        return {
            "rank": self._rank,
            "world_size": self._ranks,
            "device": str(self._trainee.device),
            "device_name": gauge.name(),
            "memory_bytes": gauge.used_bytes(),
            "peak_memory_bytes": gauge.peak_bytes(),
        }

    async def report_device_id(self) -> str:
        """The GPU's UUID, or for a CPU, one that stands for its machine."""
        return self._trainee.gauge.identity()

    async def report_node_ip_and_gpu_id(self) -> tuple[str, int | None]:
        """The address by which its peers reach it, and its GPU's index there."""
        return self._host, self._trainee.gauge.index()

    async def get_free_memory_bytes(self) -> int:
        return self._trainee.gauge.free_bytes()

    async def get_total_memory_bytes(self) -> int:
        return self._trainee.gauge.total_bytes()

    async def reset_peak_memory_stats(self) -> None:
        self._trainee.gauge.reset_peak()

    async def maybe_init_zmq(self) -> None:
        """Begin to serve the weights on its machine, unless it does already."""
        if self._stream is None:
            address = new_address(self._config.folder)
            server = self._resources.enter_context(WeightServer.listen(address))
            server.publish(self._published)
            self._group.start_soon(server.serve)
            self._stream = address, server

    async def get_zmq_address(self) -> str:
        """Where `asyncrl.pull_weights` finds them."""
        await self.maybe_init_zmq()
        assert self._stream is not None
        return self._stream[0]

    async def start_gpu_profiling(self) -> None:
        self._trainee.profiler.start()

    async def stop_gpu_profiling(self, path: PathLike = "trace.json") -> str:
        """Write a trace that Perfetto opens, and return its path."""
        return self._trainee.profiler.stop(Path(path))

    async def init_collective(
        self, ip: str, port: int, world_size: int, *, train_world_size: int, timeout: float = 300
    ) -> None:
        """Join a group in which the learners are the first ranks, in place of any earlier one."""
        require_int("world_size", world_size, self._ranks + 1)
        if train_world_size != self._ranks:
            raise SettingsError(f"train_world_size must be the number of learners, {self._ranks}")
        async with self._collective_turn:
            if self._collective is not None:
                self._collective.close()
            self._collective = None
            joining = partial(WeightReceiver, ip, port, self._rank, world_size, timeout=timeout)
            self._collective = await anyio.to_thread.run_sync(joining, abandon_on_cancel=True)

    async def broadcast_weights(self) -> int:
        """Send the newest weights to that group, while training goes on. Returns their version."""
        async with self._collective_turn:
            if self._collective is None:
                raise UsageError("this learner is in no group; call init_collective first")
            group, own = self._collective, None if self._rank else self._published
            try:
                sent = await anyio.to_thread.run_sync(group.transfer, own, abandon_on_cancel=True)
            except anyio.get_cancelled_exc_class():
                self._collective = None  # whose ranks are somewhere in the middle of it
                raise
            return sent.version

    async def get_reference_policy_logprobs(
        self, *, data: Mapping[str, Any], micro_batch_size: int | None = None
    ) -> dict[str, Array]:
        """Score `data["input_ids"]` by the weights that a language model began with."""
        if self._config.model.language is None:
            raise UsageError("only a language model has a reference policy")
        if micro_batch_size is not None:
            require_int("micro_batch_size", micro_batch_size)
        return {"reference_logprobs": self._trainee.score_reference(data, micro_batch_size)}

    async def invoke(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return await getattr(self, name)(*arguments, **keywords)

    @property
    def _host(self) -> str:
        return host_of(self._config.address) or "127.0.0.1"
