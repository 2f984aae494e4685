"""`AsyncPolicy` on the callers' loop, and `asyncrl serve` in another process."""

import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import uvloop
from gymnasium.spaces import Box, Discrete

import asyncrl
from benchmarks.serving.callers import MODELS, observation_for, with_coroutines, with_threads

ADDRESS = "tcp://127.0.0.1:5555"  # in a network namespace of its own


async def measure(model: str, path: str) -> None:
    inputs, *hidden, actions = MODELS[model]
    spaces = asyncrl.Spaces(Box(-np.inf, np.inf, (inputs,)), Discrete(actions))
    async with asyncrl.Trainer(spaces, model=asyncrl.Model(hidden=hidden)) as trainer:
        await trainer.save(path)
    policy, observation = asyncrl.load(path), observation_for(model)
    with_threads(partial(policy.act, observation, False), model, "direct", counts=[1])
    await with_coroutines(partial(asyncrl.AsyncPolicy(policy).action, observation), model, "local")

    command = [sys.executable, "-m", "asyncrl", "serve", path, "--address", ADDRESS]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            async with asyncrl.connect(ADDRESS) as client:
                await client.action(observation)
                await with_coroutines(partial(client.action, observation), model, "tcp")
        finally:
            server.terminate()


if __name__ == "__main__":
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            uvloop.run(measure(name, f"{folder}/policy.safetensors"))
