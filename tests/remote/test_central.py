import psutil
import pytest

from asyncrl import DQN, Model, SettingsError, Trainer
from tests.toys import run_script

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
def test_actor_processes_learn_with_memory_and_masks_and_import_no_torch(tmp_path, device):
    source = f"""
        import asyncio, sys, torch, asyncrl
        from tests.toys import Recall, balances

        class Encoder(torch.nn.Module):
            def forward(self, seen):
                return torch.cat([torch.nn.functional.one_hot(seen["cue"], 4), seen["time"]], 1)

        class Watched(Recall):
            def step(self, action):
                *result, info = super().step(action)
                return *result, info | dict(torch="torch" in sys.modules)

        async def main():
            async with asyncrl.Trainer(
                lambda: Watched(delay=1),
                model=asyncrl.Model(encoder=Encoder(), memory="gru", memory_size=16),
                inference="central",
                processes=2,
                device={device!r},
                seed=0,
                logging=asyncrl.Logging(info_keys=["torch"]),
            ) as trainer:
                stats = await trainer.run(until_return=0.85, steps=300_000)
                print(stats.solved, balances(stats), stats.user_metrics["torch"])

        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == "True True 0.0\n"


async def test_dqn_explores_as_the_server_says_and_it_is_replaced_if_it_dies(leftovers, caplog):
    left, me = leftovers(), psutil.Process()
    algorithm = DQN(warmup_steps=0, epsilon=0, learning_rate=1e-12)
    fixed = {"model": Model(normalize=False), "seed": 0}  # moving moments would change the policy
    async with Trainer(
        "CartPole-v1", algorithm, inference="central", processes=1, **fixed
    ) as trainer:
        stats = await trainer.run(steps=3000)
        greedy = await trainer.evaluate(100)
        assert stats.mean_return == pytest.approx(greedy.mean_return, rel=0.25)
        for child in me.children(recursive=True):
            if any(socket.laddr.endswith("/policy") for socket in child.net_connections("unix")):
                child.kill()
        assert (await trainer.run(steps=1000)).restarts == 1
    assert "the inference process was killed by signal 9" in caplog.text
    assert not left()


async def test_it_needs_actor_processes():
    with pytest.raises(SettingsError, match="set processes"):
        async with Trainer("CartPole-v1", inference="central", processes=0):
            pass
