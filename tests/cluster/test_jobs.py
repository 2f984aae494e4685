"""`asyncrl actor` and the learners that it joins."""

import asyncio
import socket
import subprocess
from contextlib import closing

import pytest

from asyncrl import PPO, SettingsError, Trainer, UnavailableError, UsageError
from asyncrl.cluster import directory
from asyncrl.cluster.directory import Directory, Member
from asyncrl.cluster.visitor import ask_for_setup
from asyncrl.wire import keys
from asyncrl.wire.connection import Route
from tests.hosts import require, run_isolated
from tests.toys import Counter, balances, start_python, until


@pytest.fixture
def redis_url(tmp_path):
    require("redis-server")
    with closing(socket.create_server(("127.0.0.1", 0))) as free:
        port = str(free.getsockname()[1])
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--requirepass", "s3cret"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            while "Ready to accept" not in server.stdout.readline():
                assert server.poll() is None
            yield f"redis://:s3cret@127.0.0.1:{port}"
        finally:
            server.kill()


async def test_an_actor_that_starts_first_joins_and_hands_in_its_last_steps(tmp_path):
    own, client, actor = keys.generate(tmp_path, ["client"], ["actor"])
    address = f"ipc://{tmp_path}/s"
    command = ("-m", "asyncrl", "actor", "--learner", address, "--keys", actor, "--actors", 2)
    with (
        start_python(tmp_path, *command, "tests.toys:Counter") as process,
        start_python(tmp_path, *command, "CartPole-v1") as misfit,
    ):
        try:
            async with Trainer(Counter, PPO(batch_size=64), actors=0, processes=0) as trainer:
                await trainer.admit_actors(address, keys=own)
                with pytest.raises(UsageError, match="already"):
                    await trainer.admit_actors()
                with pytest.raises(TimeoutError):  # a client's key gets no weights
                    async with asyncio.timeout(0.5):
                        await ask_for_setup(Route(address, keys.ClientKeys.read(client)))
                training = asyncio.create_task(trainer.run())
                await until(lambda: trainer.stats().episodes > 100)
                assert trainer.stats().actors == 2
                process.terminate()
                await until(lambda: process.poll() is not None and not trainer.stats().actors)
                trainer.stop()
                stats = await training
                assert "the learner has observations Box(0.0, inf" in await asyncio.to_thread(
                    misfit.stderr.read
                )
        finally:
            process.kill()
            misfit.kill()
    assert (process.returncode, balances(stats), stats.lost_steps) == (143, True, 0)
    assert 0 <= stats.steps - 5 * stats.episodes < 2 * 5


async def test_members_expire_and_follow_only_the_orders_after_they_joined(redis_url, monkeypatch):
    monkeypatch.setattr(directory, "BEAT_SECONDS", 0.01)
    orders = []

    async def obey(order):
        orders.append(order)

    async def count(own):
        return len(await own.members("actor"))

    async with Directory.open(redis_url, "a") as own, Directory.open(redis_url, "b") as other:
        await own.tell("stop")
        await asyncio.sleep(0.01)
        member = asyncio.create_task(own.attend(lambda: Member("actor"), obey))
        while not await count(own):
            await asyncio.sleep(0.01)
        await other.tell("stop")
        await own.tell("scale", 3)
        await until(lambda: orders)
        member.cancel()
        await asyncio.wait([member])
        assert (orders, await count(own), await count(other)) == ([("scale", 3)], 0, 0)

        monkeypatch.setattr(directory, "EXPIRY_SECONDS", 1)
        await own._beat(Member("actor"))  # and then it is killed
        assert await count(own) == 1
        await asyncio.sleep(1.1)
        assert await count(own) == 0


async def test_no_error_quotes_a_password(redis_url, tmp_path):
    for url, error in [
        (redis_url.replace("s3cret", "s3cret-not"), SettingsError),
        (redis_url.replace("redis:", "http:"), SettingsError),
        (f"unix://:s3cret@{tmp_path}/none", UnavailableError),
    ]:
        with pytest.raises(error) as caught:
            async with Directory.open(url, "a") as own:
                await own.members("actor")
        assert "s3cret" not in str(caught.value)
        assert caught.value.__cause__ is None


@pytest.mark.timeout(300)
def test_a_job_on_three_hosts_solves_cartpole_through_faults_and_trains_no_step_twice(tmp_path):
    require("redis-server", "nft", "nsenter")
    print(run_isolated(tmp_path, "-m", "tests.cluster.chaos", 0))
