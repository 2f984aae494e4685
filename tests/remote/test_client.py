"""`asyncrl.connect`, against servers that fail in each way."""

import asyncio
import random
import signal
from contextlib import asynccontextmanager
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence, Tuple

import asyncrl
from asyncrl import (
    EpisodeError,
    Model,
    ObservationError,
    OverloadedError,
    SettingsError,
    Spaces,
    Trainer,
    UnavailableError,
    UsageError,
    connect,
)
from asyncrl.remote import line, server
from asyncrl.remote.receipts import Receipts
from asyncrl.remote.server import Server
from asyncrl.wire import keys
from asyncrl.wire.socket import Socket
from tests import toys
from tests.desks import PAIR, bench_for, with_traffic
from tests.toys import balances, has_own_form, run_script, start_python, until

LOCAL = "tcp://127.0.0.1:*"


@pytest.fixture
def policy(make_checkpoint):
    return make_checkpoint(PAIR.observation_space, PAIR.action_space)[1].policy


@asynccontextmanager
async def serving(policy, address=LOCAL, known=None):
    async with bench_for(policy) as bench, Server.open(bench.desk, address, known, Receipts()) as s:
        yield bench, s.address


def test_remote_answers_are_the_local_ones(make_checkpoint, run_loop, leftovers, tmp_path):
    seen = Dict(a=Box(0, 1, (2,)), b=Tuple([Discrete(3), Sequence(Box(0, 1, (2,)), seed=0)]))
    chosen = Dict(x=Discrete(3, start=1), y=Tuple([Box(-2, 2, ()), MultiBinary(2)]))
    model = Model(memory="lstm", memory_size=4, max_items=200)
    policy = make_checkpoint(seen, chosen, model)[1].policy
    mask = {"x": [0, 1, 0]}

    async def main():
        left, state = leftovers(), None
        async with (
            serving(policy, f"ipc://{tmp_path}/s") as (bench, address),
            connect(address) as c,
        ):
            for observation in [seen.sample() for _ in range(3)]:
                local = await bench.desk.policy.action(
                    observation, True, state=state, action_mask=mask
                )
                action, context = await c.action(observation, True, state=state, action_mask=mask)
                assert has_own_form(chosen, action)
                np.testing.assert_equal((action, context), tuple(local))
                mine, theirs = [await s.forward(observation) for s in (c, bench.desk.policy)]
                np.testing.assert_equal(tuple(mine), tuple(theirs))
                state = context.state
            batch = {"a": np.eye(2), "b": ([0, 2], [[], [[1, 0]]])}
            mine, theirs = [await s.action(batch, True) for s in (c, bench.desk.policy)]
            np.testing.assert_equal(tuple(mine), tuple(theirs))
            with pytest.raises(ObservationError, match="not finite"):
                await c.action({"a": [np.nan, 0], "b": (0, [])})
        with pytest.raises(UsageError, match="closed"):
            await c.action(observation)
        assert (left(), list(tmp_path.iterdir())) == (set(), [])

    run_loop(main())


async def test_a_link_that_drops_and_repeats_records_each_call_once(policy, monkeypatch):
    rng, send = random.Random(0), Socket.send_frames

    def unreliable(socket, frames, to=b""):
        return all(send(socket, frames, to) for _ in range(rng.choice([0, 1, 1, 2])))

    monkeypatch.setattr(line, "FIRST_SILENCE", 0.005)  # so that sockets are replaced too
    monkeypatch.setattr(Socket, "send_frames", unreliable)
    monkeypatch.setattr(line._Request.__init__, "__defaults__", (0.0, 0.002))

    async def play(number):
        async with client.episode(id=str(number)) as episode:
            for step in range(5):
                taken[number, step] = await episode.act([number, step])
                await (await client.find_episode(str(number))).reward(1, final=False)
                await episode.reward(2)
                assert (episode.context.step, episode.active) == (step, True)
            await episode.end()

    taken = {}
    async with serving(policy) as (bench, address), connect(address, timeout=100) as client:
        await asyncio.gather(*map(play, range(20)))
        steps = await bench.all_steps()
    places = map(tuple, steps.observation.astype(int).tolist())
    assert (dict(zip(places, steps.action, strict=True)), len(steps)) == (taken, 100)
    assert set(steps.reward) == {3}


async def test_a_fallback_answers_until_the_server_does_and_is_never_trained_on(policy, tmp_path):
    address, receipts = f"ipc://{tmp_path}/s", Receipts()
    async with (
        bench_for(policy) as bench,
        connect(address, timeout=0.2, fallback=2) as client,
        connect(address, timeout=0.05) as strict,
    ):
        with pytest.raises(UnavailableError, match="down or overloaded"):
            await strict.action([0, 0])
        async with client.episode() as unserved:
            assert (await unserved.act([0, 0]), unserved.context.version) == (2, -1)
            await unserved.reward(1)

        @asynccontextmanager
        async def served():
            async with Server.open(bench.desk, address, None, receipts):
                while (await client.action([0, 0])).context.version < 0:
                    pass
                with mock.patch.object(client._session, "timeout", 60):  # to outlast any pause
                    yield

        async with served():
            episode = await client.start_episode(default_reward=5)
            for step in range(2):
                await episode.act([0, step])
                await episode.reward(1)
        assert (await episode.act([0, 2]), episode.active) == (2, False)
        await episode.reward(7)
        async with served():
            await episode.act([0, 3])
            assert (episode.context.step, episode.context.version) == (3, 0)
            await until(lambda: not bench.books.open)
        assert (await bench.all_steps()).reward.tolist() == [1]


async def test_a_cancelled_act_leaves_no_decision_to_be_rewarded(policy):
    async with serving(policy) as (bench, address), connect(address) as client:
        episode = await client.start_episode(id="a", default_reward=5)
        await client.action([0, 0])
        acting = asyncio.create_task(episode.act([0, 0]))
        await asyncio.sleep(0)
        acting.cancel()
        await until(lambda: not bench.books.open)
        with pytest.raises(EpisodeError, match="was aborted when a call"):
            await episode.reward(1)
        starting = asyncio.create_task(client.start_episode(id="a"))
        await asyncio.sleep(0)
        starting.cancel()
        await asyncio.wait([starting])
        assert (await client.start_episode(id="a")).active
        assert await bench.all_steps() is None


async def test_a_client_goes_on_with_a_server_that_has_other_spaces_and_no_episodes(
    policy, make_checkpoint, tmp_path
):
    async def fallback(observation, action_mask):
        return action_mask.index(1)

    address, wider = f"ipc://{tmp_path}/s", make_checkpoint(Box(0, 1, (3,)), Discrete(3))[1].policy
    async with connect(address, fallback=fallback) as client:
        async with serving(policy, address):
            episode = await client.start_episode()
            await episode.act([0, 0])
        async with serving(wider, address):
            with pytest.raises(ObservationError):
                await episode.act([0, 0, 0])
            await episode.act([0, 0, 0])
            assert (episode.active, episode.context.step, episode.context.version) == (False, 1, 0)
    async with connect(address, fallback=fallback, timeout=0.01) as client:
        assert (await client.action([0, 0], action_mask=[0, 1, 0])).action == 1


async def test_overload_is_a_typed_error_for_the_client_that_causes_it(policy, monkeypatch):
    monkeypatch.setattr(server, "MOST_REQUESTS", 40)
    async with serving(policy) as (_, address), connect(address) as a, connect(address) as b:
        await asyncio.gather(a.action([0, 0]), b.action([0, 0]))
        with pytest.raises(ObservationError, match="at most 1,024 observations"):
            await a.action(np.zeros((1025, 2)))
        calls = [a.action([0, 0]) for _ in range(line.MOST_REQUESTS + 1)] + [b.action([0, 0])]
        *results, last, other = await asyncio.gather(*calls, return_exceptions=True)
    refused = [str(each) for each in results if isinstance(each, OverloadedError)]
    assert set(refused) == {"this client has too many requests in flight; retry later"}
    assert len(results) - len(refused) == sum(not isinstance(r, Exception) for r in results) > 0
    assert (type(last), other.context.version) == (OverloadedError, 0)


async def test_only_listed_keys_get_in(policy, tmp_path):
    own, good, revoked = keys.generate(tmp_path / "keys", ["good", "revoked"])
    *_, later = keys.generate(tmp_path / "keys", ["later"])
    _, stranger = keys.generate(tmp_path / "other", ["good"])
    assert {file.stat().st_mode & 0o777 for file in (own, good, later)} == {0o600}
    lines = [each for each in own.read_text().splitlines() if not each.startswith('"revoked"')]
    own.write_text("\r\n".join(lines), encoding="utf-8-sig")

    async def gets_in(file, timeout):
        async with connect(address, keys=file, timeout=timeout, fallback=0) as client:
            return (await client.action([0, 0])).context.version >= 0

    async with serving(policy, known=keys.ServerKeys.read(own)) as (_, address):
        outsiders = asyncio.gather(*(gets_in(file, 1) for file in (None, revoked, stranger)))
        assert [await gets_in(file, 30) for file in (good, later)] == [True, True]
        assert await outsiders == [False] * 3
    with pytest.raises(SettingsError, match="a client's file") as caught:
        connect(address, keys=own)
    assert keys.ServerKeys.read(own).secret.decode() not in str(caught.getrepr(style="native"))
    for name in ("good", "server", "../up"):
        with pytest.raises(SettingsError, match=name):
            keys.generate(tmp_path / "keys", [name])


async def test_an_address_that_is_open_malformed_or_taken_is_refused(policy, tmp_path):
    (tmp_path / "notes").write_text("kept")
    async with serving(policy, f"ipc://{tmp_path}/s") as (bench, taken):
        for address, message in [
            ("tcp://*:5555", "needs keys"),
            ("tcp://0.0.0.0:5555", "needs keys"),
            ("tcp://127.0.0.1.invalid:5555", "needs keys"),
            ("tcp://127.0.0.1;192.0.2.1:5555", "is like"),
            ("127.0.0.1:5555", "is like"),
            ("tcp://127.0.0.1:70000", "is like"),
            (taken, "in use"),
            (f"ipc://{tmp_path}/notes", "in use"),
            (f"ipc://{tmp_path}/no/folder", "No such file"),
        ]:
            with pytest.raises(SettingsError, match=message):
                async with Server.open(bench.desk, address):
                    pass
    assert (tmp_path / "notes").read_text() == "kept"
    with pytest.raises(SettingsError, match="needs keys"):
        connect("tcp://192.0.2.1:5555")


async def test_serve_takes_up_newer_checkpoints_without_dropping_one_request(
    make_checkpoint, tmp_path
):
    def write(version):
        make_checkpoint(PAIR.observation_space, PAIR.action_space, seed=version)[1].write(tmp_path)

    async def visit(rng):
        async with client.episode() as episode:
            await episode.act([0, 0])
            await episode.reward(1)
            await episode.end()
        versions.add(episode.context.version)

    async def update():
        await until(lambda: versions)
        (tmp_path / "latest.safetensors").write_bytes(b"damaged")
        assert "kept the last weights" in await asyncio.to_thread(process.stderr.readline)
        write(2)
        await until(lambda: 2 in versions)

    write(1)
    versions, address = set(), f"ipc://{tmp_path}/s"
    with start_python(tmp_path, "-m", "asyncrl", "keygen") as process:
        assert "keys/client.key" in process.communicate()[0]
    arguments = ("serve", ".", "--address", address, "--keys", "keys/server.key")
    with start_python(tmp_path, "-m", "asyncrl", *arguments) as process:
        try:
            assert address in process.stderr.readline()
            async with connect(address, keys=tmp_path / "keys/client.key") as client:
                await with_traffic(update(), visit, 4)
            source = f"""
                import asyncio, sys, asyncrl

                async def main():
                    async with asyncrl.connect({address!r}, keys="keys/client.key") as client:
                        print((await client.action([0, 0]))[1].version, "torch" in sys.modules)

                asyncio.run(main())
            """
            assert run_script(tmp_path, source) == "2 False\n"
        finally:
            process.terminate()
    assert (versions, process.returncode) == ({1, 2}, 128 + signal.SIGTERM)


async def test_200_clients_some_of_which_vanish_train_cartpole(tmp_path):
    env, decisions, vanished = gymnasium.make("CartPole-v1"), 0, 0
    unused, playing = [gymnasium.make("CartPole-v1") for _ in range(200)], True

    async def play(seed):
        nonlocal decisions, vanished
        env, rng = unused.pop(), np.random.default_rng(seed)
        while playing:
            async with connect(address, timeout=100) as client:
                while playing and rng.random() < 0.9:
                    observation, _ = env.reset(seed=int(rng.integers(1 << 30)))
                    episode, ended = await client.start_episode(ttl=100), False
                    while playing and not ended:
                        action = await episode.act(observation)
                        decisions += 1
                        observation, reward, terminated, truncated, _ = env.step(action)
                        await episode.reward(reward)
                        ended = terminated or truncated
                    await episode.end(observation, truncated=not terminated)
                await (await client.start_episode(ttl=100)).act(env.reset()[0])
                decisions, vanished = decisions + 1, vanished + 1

    async with Trainer(Spaces(env.observation_space, env.action_space), seed=0) as trainer:
        address = await trainer.listen()
        async with asyncio.TaskGroup() as group:
            for seed in range(200):
                group.create_task(play(seed))
            training = group.create_task(trainer.run())
            solved = False
            while not solved:
                await asyncio.sleep(1)
                await trainer.save(tmp_path)
                policy = asyncrl.load(tmp_path)
                scores = (toys.play(policy, env, seed) for seed in range(100))
                solved = min(next(scores) for _ in range(5)) >= 475 <= np.mean([*scores])
            playing = False
            trainer.stop()
        assert balances(await training)
        assert await trainer.abort_episodes() == vanished > 200
        stats = trainer.stats()
    assert (stats.steps, stats.drop_reasons) == (decisions, {"unresolved": vanished})
    assert balances(stats)
