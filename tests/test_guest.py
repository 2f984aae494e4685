"""The host program is left as it was found, however a trainer ends."""

import asyncio
import contextlib
import signal
import time

import anyio
import psutil
import pytest

import asyncrl
from asyncrl import PPO, Trainer, UsageError
from tests.toys import Census, Counter, Slow, balances, run_script, start_script, until

QUICK = PPO(batch_size=256, epochs=1)


async def cancel_repeatedly(task):
    while not task.done():
        task.cancel()
        await asyncio.sleep(0.001)
    assert task.cancelled()


@pytest.mark.cold
def test_cancelling_the_start_leaves_nothing(run_loop, leftovers):
    census = Census()

    async def enter(processes):
        async with Trainer(lambda: Slow(Counter(census)), processes=processes):
            await asyncio.sleep(1000)

    async def main():
        left = leftovers()
        for processes in (0, 1):
            for turns, seconds in [(1, 0), (2, 0), (3, 0), (5, 0), (9, 0), (0, 0.05), (0, 0.8)]:
                task = asyncio.create_task(enter(processes))
                for _ in range(turns):
                    await asyncio.sleep(0)
                if seconds:
                    await asyncio.sleep(seconds)
                await cancel_repeatedly(task)
                assert not left()

    run_loop(main())
    assert census.built == census.closed > 0


@pytest.mark.parametrize("processes", [0, 1])
def test_cancelling_any_call_leaves_a_trainer_that_works(run_loop, processes, leftovers, tmp_path):
    async def main():
        left = leftovers()
        options = {"actors": 8, "processes": processes, "run_dir": tmp_path / "run"}
        async with Trainer(lambda: Slow(Counter(length=200)), QUICK, **options) as trainer:
            calls = [
                trainer.run,
                lambda: trainer.run(until_return=1e12),
                lambda: trainer.scale(300),
                lambda: trainer.scale(8),
                lambda: trainer.evaluate(50),
                lambda: trainer.save(tmp_path / "saved"),
            ]
            for delay in (0, 0.001, 0.01, 0.1):
                for call in calls:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(delay):
                            await call()
                    with anyio.move_on_after(delay):
                        await call()
                assert balances(await trainer.run(steps=1))
            assert trainer.stats().actors == 8
            while not trainer.stats().episodes:  # without which there is no best checkpoint
                await trainer.run(steps=500)
        assert not left()

    run_loop(main())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "saved"]
    kept = {"latest.safetensors", "best.safetensors", "settings.json", "metrics.jsonl"}
    assert {path.name for path in (tmp_path / "run").iterdir()} == kept


@pytest.mark.cold
async def test_cancelling_a_run_and_then_its_cleanup_still_saves(leftovers, tmp_path):
    census, left = Census(), leftovers()
    trainer = Trainer(lambda: Slow(Counter(census)), QUICK, run_dir=tmp_path)

    async def train():
        async with trainer:
            await trainer.run()

    task = asyncio.create_task(train())
    await until(lambda: census.steps > 2000)
    await cancel_repeatedly(task)
    assert not left()
    assert census.built == census.closed
    assert trainer.stats().steps == census.steps
    assert asyncrl.load(tmp_path).weights["inputs.moments.0.count"] == trainer.stats().trained_steps


@pytest.mark.cold
async def test_it_can_be_closed_from_another_task_with_calls_under_way(leftovers, tmp_path):
    left = leftovers()
    trainer = Trainer(lambda: Slow(Counter(length=10**5)), QUICK, run_dir=tmp_path)
    await asyncio.create_task(trainer.__aenter__())
    training, evaluating = map(asyncio.create_task, (trainer.run(), trainer.evaluate()))
    await until(lambda: trainer.stats().updates)
    await asyncio.create_task(trainer.__aexit__(None, None, None))
    assert balances(await training)
    with pytest.raises(UsageError, match="closed during this call"):
        await evaluating
    with pytest.raises(UsageError, match="not open"):
        await trainer.run()
    assert asyncrl.load(tmp_path).weights["inputs.moments.0.count"] > 0
    assert not left()


async def test_async_envs_are_cancelled_once_and_may_hold_a_task_group():
    events = []

    class Client(Slow):
        async def step(self, action):
            try:
                events.append("stepping")
                await asyncio.sleep(1000)
            finally:
                await asyncio.sleep(0.01)
                events.append("cleaned up")

        async def close(self):
            await asyncio.sleep(0.01)
            await self.group.__aexit__(None, None, None)
            events.append("closed")

    async def connect():
        client = Client(Counter())
        client.group = await anyio.create_task_group().__aenter__()
        return client

    async with Trainer(connect, actors=2, limits=asyncrl.Limits(grace=0)) as trainer:
        training = asyncio.create_task(trainer.run())
        await until(lambda: events.count("stepping") == 2)
        await trainer.scale(1)
    await training
    assert events == ["closed", "stepping", "stepping", *["cleaned up", "closed"] * 2]


def test_a_host_that_forks_and_fills_its_executor_is_no_obstacle(tmp_path):
    output = run_script(
        tmp_path,
        """
        import asyncio, os, signal, threading, time
        from concurrent.futures import ThreadPoolExecutor
        import asyncrl
        from tests.toys import Counter

        class Loud(Counter):
            def close(self):
                print("closed")

        async def main():
            loop, done = asyncio.get_running_loop(), threading.Event()
            loop.set_default_executor(ThreadPoolExecutor(1))
            loop.run_in_executor(None, done.wait)
            async with asyncrl.Trainer(Loud, actors=1, run_dir="run") as trainer:
                if not (fork := os.fork()):
                    time.sleep(100)
                    os._exit(0)
                await trainer.policy.action([0, 0, 0])
                await trainer.run(steps=1)
            os.kill(fork, signal.SIGKILL)
            done.set()

        asyncio.run(main())
        """,
        env={"PYTHONWARNINGS": "ignore::DeprecationWarning"},
    )
    assert output.split() == ["closed", "closed"]


def test_an_unguarded_script_with_its_own_envs_trains_without_torch(tmp_path):
    output = run_script(
        tmp_path,
        """
        import asyncio, sys
        import gymnasium, asyncrl

        print("top")

        class Mine(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(2)

            def reset(self, *, seed=None, options=None):
                return 0, {}

            def step(self, action):
                assert "torch" not in sys.modules
                return 0, float(action), True, False, {}

        gymnasium.register("Mine-v0", "__main__:Mine")

        async def train(env):
            async with asyncrl.Trainer(env) as trainer:
                stats = await trainer.run(steps=6000)
                print(trainer.settings.processes > 0, (await trainer.evaluate()).mean_return)

        asyncio.run(train(Mine))
        asyncio.run(train("Mine-v0"))
        print("torch" in sys.modules)
        """,
    )
    assert output.splitlines() == ["top", "True 1.0", "True 1.0", "False"]
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


def test_no_global_setting_of_the_host_changes(tmp_path):
    output = run_script(
        tmp_path,
        """
        import asyncio, gc, logging, os, random, signal, sys
        import numpy, structlog, torch

        def settings():
            return [
                asyncio.get_event_loop_policy(),
                [signal.getsignal(number) for number in signal.valid_signals()],
                (logging.root.level, logging.root.handlers[:], structlog.is_configured()),
                (random.getstate(), numpy.random.get_state()[1].tolist(), numpy.geterr()),
                torch.get_rng_state().tolist(),
                (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
                (torch.get_num_threads(), torch.is_grad_enabled(), sys.getswitchinterval()),
                dict(os.environ),
            ]

        async def main():
            before = settings()
            import asyncrl

            async with asyncrl.Trainer("Pendulum-v1", processes=0, seed=0) as trainer:
                training = asyncio.create_task(trainer.run(steps=4000))
                print(all([settings() == before async for _ in trainer.watch(0.01)]))
                await training
                await trainer.evaluate(2)
            print(settings() == before)

        asyncio.run(main())
        """,
    )
    assert output.split() == ["True", "True"]


def test_children_die_with_their_parent_even_when_an_env_hangs(tmp_path):
    source = """
        import asyncio, subprocess, time
        import asyncrl
        from tests.toys import Counter

        class Hanging(Counter):
            def step(self, action):
                subprocess.Popen(["sleep", "1000"])
                print("stuck")
                time.sleep(1000)

        async def main():
            async with asyncrl.Trainer(Hanging, actors=1, processes=1) as trainer:
                await trainer.run()

        asyncio.run(main())
    """
    with start_script(tmp_path, source, env={"TMPDIR": str(tmp_path)}) as parent:
        assert parent.stdout.readline() == "stuck\n"
        children = psutil.Process(parent.pid).children(recursive=True)
        folders = {child.cmdline()[-2] for child in psutil.Process(parent.pid).children()}
        parent.send_signal(signal.SIGKILL)
    assert len(children) == 3

    def alive(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(alive, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert [(tmp_path / folder).exists() for folder in folders] == [False]
