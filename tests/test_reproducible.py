import asyncio

import psutil
import pytest

from asyncrl import IMPALA, PPO, Limits, Logging, Model, SettingsError, Trainer, UsageError
from asyncrl.models.checkpoint import Checkpoint
from tests.toys import Counter, Recall, Slow


async def train(env, algorithm, folder, disturb=False, limit=None, **options):
    logging = Logging(interval=0.01, evaluate_every=500 * disturb)
    options = {"seed": 3, "run_dir": folder, "reproducible": True, "logging": logging, **options}
    async with Trainer(env, algorithm, device="cpu", **options) as trainer:
        while disturb and not limit and trainer.stats().trained_steps < 2048:
            training = asyncio.create_task(trainer.run(steps=512))
            await trainer.policy.action(Recall().reset()[0], action_mask=[1] * 6)
            await asyncio.sleep(0.01)
            trainer.stop()
            await training
        await trainer.run(**limit or {"steps": 4096 - trainer.stats().trained_steps})
    return {name: tensor.tobytes() for name, tensor in Checkpoint.read(folder).tensors.items()}


async def test_a_seed_gives_the_same_bits_whatever_else_goes_on(tmp_path):
    algorithm, model = PPO(batch_size=256, rollout_length=8), Model(memory="gru", memory_size=8)
    calm, disturbed, other = await asyncio.gather(
        train(Recall, algorithm, tmp_path / "a", model=model),
        train(Recall, algorithm, tmp_path / "b", model=model, disturb=True),
        train(Recall, algorithm, tmp_path / "c", model=model, seed=4),
    )
    assert calm == disturbed != other


async def test_so_does_a_run_that_ends_at_a_return(tmp_path):
    options = {"limit": {"until_return": 150}, "processes": 0, "actors": 40}
    first, second = await asyncio.gather(
        train("CartPole-v1", IMPALA(), tmp_path / "a", **options),
        train("CartPole-v1", IMPALA(), tmp_path / "b", disturb=True, **options),
    )
    assert first == second


async def test_what_depends_on_timing_is_refused():
    for env, options in ((lambda: Slow(Counter()), {}), (Counter, {"processes": 2})):
        with pytest.raises(SettingsError, match="reproducible=True needs"):
            async with Trainer(env, reproducible=True, **options):
                pass
    async with Trainer(Counter, reproducible=True, processes=0) as trainer:
        with pytest.raises(UsageError, match="can't be scaled"):
            await trainer.scale(2)
        with pytest.raises(UsageError, match="time limit"):
            await trainer.run(seconds=1)


@pytest.mark.cold
async def test_cpus_size_a_trainer_and_can_pin_it():
    me = psutil.Process()
    own, before = me.cpu_affinity(), set(me.children())
    assert Limits(cpus=1).cores == 1
    async with Trainer(Counter, limits=Limits(cpus=own[-1:])) as trainer:
        assert trainer.settings.processes == 1
        assert [child.cpu_affinity() for child in set(me.children()) - before] == [own[-1:]] * 2
    assert me.cpu_affinity() == own
    with pytest.raises(SettingsError, match="cpus must be among"):
        Limits(cpus=[max(own) + 1])
