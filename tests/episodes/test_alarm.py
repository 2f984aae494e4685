import asyncio
import math

from asyncrl.episodes.alarm import Alarm


async def test_it_rings_for_the_soonest_deadline_and_is_then_due_by_any_clock():
    alarm, rung = Alarm(), asyncio.Queue()
    for deadline in (1000, 0.001, 2000):
        alarm.ring_by(deadline, 0, lambda own=deadline: rung.put_nowait(own))
    assert alarm.at == 0.001
    assert await asyncio.wait_for(rung.get(), 60) == 0.001
    assert alarm.at < 0  # so that a timer that was early isn't taken for one that is still set


async def test_without_a_deadline_it_falls_silent():
    alarm, rung = Alarm(), []
    for deadline in (0, math.inf):
        alarm.ring_by(deadline, 0, lambda: rung.append(True))
    await asyncio.sleep(0.02)
    assert (rung, alarm.at) == ([], math.inf)
