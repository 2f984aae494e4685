"""Autobatches requests for replies, on a thread that lasts only while there are some."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Container, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from asyncrl.errors import PolicyError
from asyncrl.language.decoder import Decoder, Draft
from asyncrl.language.loading import learned_tensors, set_weights
from asyncrl.wire.weights import PolicyState

CPU_ROWS, GPU_ROWS = 64, 256  # in a batch
CPU_PREFILL, GPU_PREFILL = 2048, 16_384  # tokens, with padding, in one pass over new prompts


@dataclass(eq=False)
class Request(Draft):
    snapshot: PolicyState | None = None  # the weights that it must have, if not simply the newest
    version: int = 0  # of the oldest weights that it had
    done: Future[None] = field(default_factory=Future)


class Writer:
    """New weights take over between two tokens, except from requests that are for a snapshot."""

    def __init__(self, model: Any, stops: Container[int], seed: int) -> None:
        self.newest: PolicyState | None = None
        self.busy_seconds = 0.0
        self._model = model
        self._tensors = learned_tensors(model)
        self._loaded: PolicyState | None = None
        self._decoder = Decoder(model, stops, seed)
        is_cpu = model.device.type == "cpu"
        self._rows, self._prefill = (CPU_ROWS, CPU_PREFILL) if is_cpu else (GPU_ROWS, GPU_PREFILL)
        self._waiting: deque[Request] = deque()
        self._active: dict[Draft, Request] = {}
        self._gathered: dict[asyncio.AbstractEventLoop, list[Request]] = {}
        self._lock = threading.Lock()
        self._is_closed = False
        self._thread: threading.Thread | None = None

    async def write(self, request: Request) -> None:
        """Those of one turn of the loop start together, so that they can share their prompt."""
        loop = asyncio.get_running_loop()
        if loop not in self._gathered:
            loop.call_soon(lambda: self.submit(self._gathered.pop(loop)))
        self._gathered.setdefault(loop, []).append(request)
        try:
            await asyncio.wrap_future(request.done)
        finally:
            request.is_wanted = False

    def submit(self, requests: Sequence[Request]) -> None:
        with self._lock:
            self._waiting += requests
            if self._thread is None and not self._is_closed:
                self._thread = threading.Thread(target=self._work, name="asyncrl writer")
                self._thread.start()

    def close(self) -> None:
        """Give up every request, and wait for the thread to end."""
        with self._lock:
            self._is_closed, thread = True, self._thread
        if thread is not None:
            thread.join()

    def _work(self) -> None:
        while True:
            with self._lock:
                joining = self._choose()
                if self._is_closed or not self._active:
                    self._thread = None
                    return
            started = time.perf_counter()
            try:
                self._step(joining)
            except Exception as error:
                self._decoder.clear()
                self._fail(list(self._active), error)
            self.busy_seconds += time.perf_counter() - started

    def _choose(self) -> list[Request]:
        """In their order, as many as fit the batch and need the same weights as those in it."""
        joining: list[Request] = []
        prompts: set[tuple[int, ...]] = set()
        while self._waiting and len(self._active) < self._rows:
            request = self._waiting[0]
            if request.is_wanted:
                first = next(iter(self._active.values()), request)
                prompts.add(request.prompt)
                is_full = len(prompts) > 1 and len(prompts) * max(map(len, prompts)) > self._prefill
                if is_full or request.snapshot is not first.snapshot:
                    break
                joining.append(self._active.setdefault(request, request))
            self._waiting.popleft()
        return joining

    def _step(self, joining: list[Request]) -> None:
        state = next(iter(self._active.values())).snapshot or self.newest
        if state is not None and state is not self._loaded:
            self._loaded = None
            set_weights(self._tensors, state.weights)
            self._loaded = state
        self._decoder.advance()
        if joining:
            for request in joining:
                request.version = 0 if state is None else state.version
            try:
                self._decoder.admit(joining)
            except Exception as error:  # which leaves those under way as they were
                self._fail(joining, error)
        for draft in self._decoder.draw() if self._active else ():
            with suppress(InvalidStateError):  # it was cancelled
                self._active.pop(draft).done.set_result(None)

    def _fail(self, drafts: Sequence[Draft], cause: Exception) -> None:
        mend = "; lower max_length or actors" if isinstance(cause, torch.OutOfMemoryError) else ""
        for request in map(self._active.pop, drafts):
            error = PolicyError(f"the language model raised {type(cause).__name__}: {cause}{mend}")
            error.__cause__ = cause
            with suppress(InvalidStateError):
                request.done.set_exception(error)
