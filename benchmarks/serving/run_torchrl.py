"""TorchRL's `InferenceServer` in a thread, called from threads and from coroutines."""

import asyncio

import torch
import uvloop
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.modules.inference_server import InferenceServer, ThreadingTransport

from benchmarks.serving.callers import (
    MODELS,
    observation_for,
    torch_policy,
    with_coroutines,
    with_threads,
)


def measure(model: str) -> None:
    policy = TensorDictModule(torch_policy(model), ["observation"], ["action", "log_prob"])
    request = TensorDict({"observation": torch.from_numpy(observation_for(model))})
    transport = ThreadingTransport()
    options = {"max_batch_size": 128, "collate_fn": torch.stack, "collect_stats": False}
    with InferenceServer(policy, transport, **options):
        with_threads(lambda: transport.submit(request).result(), model, "local")
        uvloop.run(
            with_coroutines(lambda: asyncio.wrap_future(transport.submit(request)), model, "local")
        )


if __name__ == "__main__":
    for name in MODELS:
        measure(name)
