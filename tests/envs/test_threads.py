import asyncio
import threading

import pytest

from asyncrl import threaded
from tests.toys import Census, Counter, until


async def test_each_env_lives_in_one_thread_and_they_block_together():
    barrier, threads = threading.Barrier(4, timeout=30), {}

    class Blocking(Counter):
        def __init__(self):
            super().__init__()
            threads[self] = {threading.current_thread()}

        def step(self, action):
            barrier.wait()
            threads[self].add(threading.current_thread())
            return super().step(action)

        def close(self):
            threads[self].add(threading.current_thread())

    envs = [await threaded(Blocking)() for _ in range(4)]
    await asyncio.gather(*(env.step(0) for env in envs))
    await asyncio.gather(*(env.close() for env in envs))
    assert [len(own) for own in threads.values()] == [1] * 4
    await until(lambda: not any(thread.is_alive() for (thread,) in threads.values()))


async def test_an_env_whose_builder_was_cancelled_is_still_closed():
    census, started, release = Census(), threading.Event(), threading.Event()

    def build():
        started.set()
        release.wait()
        return Counter(census)

    building = asyncio.ensure_future(threaded(build)())
    await until(started.is_set)
    building.cancel()
    asyncio.get_running_loop().call_later(0.05, release.set)
    with pytest.raises(asyncio.CancelledError):
        await building
    assert census.closed == 1
