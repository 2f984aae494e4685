"""A job on three hosts, through every kind of fault. Run it in a network namespace of its own.

The hosts are namespaces on one bridge. Redis is here, at .1, and two learners are at .2.
"""

import asyncio
import os
import random
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import numpy as np
import psutil

import asyncrl
import asyncrl.cli
from asyncrl.algorithms.catalog import ALGORITHMS
from asyncrl.models.checkpoint import Checkpoint
from tests.toys import play

NET, STEP_BITS, SCALE = "10.77.0", 20, 2.0**-51
ENV, REDIS = "tests.cluster.chaos:Numbered", f"redis://:a-password@{NET}.1:6379"
CLI = [sys.executable, "-m", "asyncrl"]


class Numbered:
    """A slow CartPole whose rewards carry, in their last digits, its name and the step's number."""

    def __init__(self):
        self.env, self.number = gymnasium.make("CartPole-v1"), random.getrandbits(26) << STEP_BITS
        self.observation_space, self.action_space = (
            self.env.observation_space,
            self.env.action_space,
        )

    async def reset(self, **arguments):
        return self.env.reset(**arguments)

    async def step(self, action):
        await asyncio.sleep(0.01)
        observation, reward, *rest = self.env.step(action)
        self.number += 1
        return observation, reward + self.number * SCALE, *rest


@dataclass(frozen=True, kw_only=True)
class Bookkeeper(asyncrl.PPO):
    """Writes each step's reward at its place in the history, so a rollback overwrites it."""

    def update(self, network, batch):
        from asyncrl.models.joint import JOINT  # which imports torch

        joint = JOINT.get()
        with open("history", "r+b") as file:
            file.seek(8 * (batch.trained_steps + sum(joint.sizes[: joint.rank])))
            file.write(batch.reward.numpy().tobytes())
        return super().update(network, batch)


def numbers(span):
    """One learner may not have written its part of the last batch yet."""
    rewards = np.fromfile("history")[span]
    return ((rewards[: np.append(rewards, 0).argmin()] - 1) / SCALE).astype(int)


def history(steps=None):
    """For each env, the numbers of its steps that were trained on."""
    by_env = defaultdict(list)
    for number in numbers(slice(steps)).tolist():
        by_env[number >> STEP_BITS].append(number % (1 << STEP_BITS))
    return by_env


def until(condition, what):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"waited too long for {what}"
        time.sleep(0.05)


def progress(what, envs=1):
    """Wait until steps of this many envs are trained on."""
    done = os.path.getsize("history") // 8

    def has_grown():
        return len(set((numbers(slice(done, None)) >> STEP_BITS).tolist())) >= envs

    until(has_grown, what)


class Network:
    def __init__(self, stack):
        self._stack, self._hosts = stack, {}
        self.run(1, "ip link add name hub up type bridge")
        self.run(1, f"ip addr add {NET}.1/24 dev hub")
        for host in (2, 3, 4):
            pid = self.start(1, "unshare", "--net", "sleep", "600").pid
            here = os.readlink("/proc/self/ns/net")
            until(lambda: os.readlink(f"/proc/{pid}/ns/net") != here, "a host")  # noqa: B023
            self._hosts[host] = ["nsenter", f"--net=/proc/{pid}/ns/net"]
            self.run(
                1, f"ip link add name v{host} master hub up type veth peer name eth netns {pid}"
            )
            self.run(host, f"ip addr add {NET}.{host}/24 dev eth; ip link set eth up")
            self.run(host, "ip link set lo up")

    def run(self, host, script):
        subprocess.run([*self._hosts.get(host, []), "sh", "-ec", script], check=True)

    def start(self, host, *command):
        with open("log", "a") as log:
            process = subprocess.Popen(
                [*self._hosts.get(host, []), *command], stdout=log, stderr=log
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


def ask(*arguments):
    return subprocess.run([*CLI, *arguments], capture_output=True, text=True).stdout


def main(stack, rng):
    os.environ["ASYNCRL_REDIS"] = REDIS
    Path("history").touch()
    ask("keygen", "--actors", "actor")
    network = Network(stack)

    def start_redis():
        return network.start(1, "redis-server", "--save", "", "--requirepass", "a-password")

    def start_actor(host):
        return network.start(host, *CLI, "actor", ENV, "--keys", "keys/actor.key", "--actors", "48")

    def start_learner():  # at a new port each time
        flags = f"--address tcp://{NET}.2:* --keys keys/server.key --run-dir run --resume"
        flags += " --algo ppo --steps 9999999 --evaluate-every 0 --processes 0 --learners 2"
        flags += " --checkpoint-interval 1 --snapshot-interval 1 --frozen-after 1.5"
        return network.start(2, sys.executable, "-m", __spec__.name, "learner", ENV, *flags.split())

    def checkpoint():
        return Checkpoint.read("run")

    actors = {host: start_actor(host) for host in (3, 4)}  # before Redis, and before the learner
    redis, learner = start_redis(), start_learner()
    progress("both hosts to join", 96)

    cut = rng.choice([3, 4])
    chain = "add chain inet t in { type filter hook input priority 0; policy drop; }"
    network.run(cut, f"nft 'add table inet t; {chain}'")
    redis.kill()
    healed = time.monotonic() + 4  # long enough to be taken for gone
    while time.monotonic() < healed:
        progress("training without Redis and one host")
    network.run(cut, "nft flush ruleset")
    start_redis()
    progress("the partition to heal", 96)
    # An actor that has gone over to the other learner may have its steps trained out of order.
    until(lambda: all(max(own) == len(own) for own in history().values()), "no step to be missing")
    until(lambda: ask("status").count(" actor ") == 2, "all to be listed again")

    stopped, killed = rng.sample([3, 4], 2)
    actors[stopped].send_signal(signal.SIGSTOP)
    actors[killed].kill()
    actors[killed] = start_actor(killed)
    psutil.Process(learner.pid).children()[rng.randrange(2)].suspend()
    until(lambda: "It is being replaced" in Path("log").read_text(), "the frozen learner's end")
    actors[stopped].send_signal(signal.SIGCONT)
    until(lambda: checkpoint().version > 1_000_000, "a new learner process")
    learner.kill()
    learner.wait()
    learner = start_learner()
    trained = checkpoint().about["trained_steps"]
    until(lambda: checkpoint().about["trained_steps"] > trained, "a new learner")

    env, played = gymnasium.make("CartPole-v1"), set()

    def is_solved():
        saved = checkpoint()
        if saved.version in played:
            return False
        played.add(saved.version)
        scores = (play(saved.policy, env, seed) for seed in range(100))
        return min(next(scores) for _ in range(3)) >= 475 <= np.mean([*scores])

    until(is_solved, "CartPole to be solved")
    ask("tell", "scale", "5")
    until(lambda: " 10 " in ask("status"), "the actors to be scaled")
    ask("tell", "stop")
    assert [process.wait(30) for process in (learner, *actors.values())] == [0, 0, 0]

    about = checkpoint().about
    steps = history(about["trained_steps"]).values()
    assert all(len(own) == len(set(own)) for own in steps)
    assert sum(map(len, steps)) == about["trained_steps"]
    texts = [Path(name).read_text() for name in ("log", "run/settings.json", "run/metrics.jsonl")]
    assert not any("a-password" in text or "Traceback" in text for text in texts)
    # Each of two rollbacks may take a second of what 96 envs can make, and two batches.
    lost = sum(max(own) - len(own) for own in steps)
    assert lost <= 2 * (96 / 0.01 + 2 * 1536)
    print(f"rolled back {lost} of {about['trained_steps']} steps")


if __name__ == "__main__":
    if sys.argv[1] == "learner":
        ALGORITHMS["ppo"] = Bookkeeper
        asyncrl.cli.main()
    else:
        with ExitStack() as stack:
            main(stack, random.Random(int(sys.argv[1])))
