"""What every W6 runner shares: the models, and callers that each ask again at once."""

import asyncio
import json
import threading
import time
from collections.abc import Awaitable, Callable

import numpy as np

MODELS = {"small": (4, 64, 64, 2), "large": (256, 512, 512, 16)}  # inputs, layers and actions
CALLERS = (1, 10, 100, 1000)
WARM_UP, SECONDS = 0.5, 2.0


def observation_for(model: str) -> np.ndarray:
    return np.random.default_rng(0).normal(size=MODELS[model][0]).astype(np.float32)


def torch_policy(model: str) -> Callable:
    """A peer's: from observations to sampled actions and their log-probabilities, leanly."""
    import torch

    torch.set_num_threads(1)
    inputs, first, second, actions = MODELS[model]
    linear, tanh = torch.nn.Linear, torch.nn.Tanh
    network = torch.nn.Sequential(
        linear(inputs, first), tanh(), linear(first, second), tanh(), linear(second, actions)
    ).requires_grad_(False)

    def decide(observations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        log_probs = network(observations).log_softmax(-1)
        chosen = (log_probs - torch.empty_like(log_probs).exponential_().log_()).argmax(-1)
        return chosen, log_probs.gather(-1, chosen[..., None])[..., 0]

    return decide


class Window:
    """The latencies of the calls that end in it. It lasts until each caller has had a few."""

    def __init__(self, callers: int) -> None:
        self._callers = callers
        self._opens = time.perf_counter() + WARM_UP
        self._warm = 0
        self._latencies: list[float] = []
        self._closes = np.inf

    def note(self, started: float) -> bool:
        """Whether to go on."""
        now = time.perf_counter()
        if now > self._closes:
            return False
        if now < self._opens or self._warm < self._callers:
            self._warm += 1
            self._opens = max(self._opens, now)
            return True
        self._latencies.append(now - started)
        if now > self._opens + SECONDS and len(self._latencies) >= 3 * self._callers:
            self._closes = now
        return True

    def report(self, model: str, way: str) -> None:
        rate = len(self._latencies) / (self._closes - self._opens)
        p99 = float(np.percentile(self._latencies, 99))
        print(json.dumps([model, self._callers, way, rate, p99]), flush=True)


async def with_coroutines(call: Callable[[], Awaitable], model: str, way: str) -> None:
    async def caller(window: Window) -> None:
        while True:
            started = time.perf_counter()
            await call()
            if not window.note(started):
                return

    for callers in CALLERS:
        window = Window(callers)
        await asyncio.gather(*(caller(window) for _ in range(callers)))
        window.report(model, way)


def with_threads(call: Callable[[], object], model: str, way: str, counts=CALLERS) -> None:
    def caller(window: Window, barrier: threading.Barrier) -> None:
        barrier.wait()
        while True:
            started = time.perf_counter()
            call()
            if not window.note(started):
                return

    for callers in counts:
        shared = Window(callers), threading.Barrier(callers)
        threads = [threading.Thread(target=caller, args=shared) for _ in range(callers)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        shared[0].report(model, way)
