"""`PolicyWorker`, through `trainer.learner`."""

import asyncio
import json
import textwrap

import numpy as np
import pytest

import asyncrl
from asyncrl import PPO, ProcessError, Trainer, UsageError
from tests.hosts import run_isolated
from tests.test_supervision import children
from tests.toys import Counter, balances


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.cold
async def test_a_learner_answers_for_itself_until_it_is_shut_down(device, tmp_path, leftovers):
    left, options = leftovers(), {"processes": 0, "device": device}
    model = asyncrl.Model(hidden=(2048, 2048))
    async with Trainer(Counter, PPO(batch_size=64, epochs=1), model=model, **options) as trainer:
        learner, [[process], _] = trainer.learner, children()
        await learner.start_gpu_profiling()
        await trainer.run(steps=128)
        with pytest.raises(asyncrl.CheckpointError, match="can't write"):
            await learner.stop_gpu_profiling("/dev/null/trace.json")
        with open(await learner.stop_gpu_profiling(tmp_path / "trace.json")) as file:
            names = [event["name"] for event in json.load(file)["traceEvents"]]
        assert {"update", "aten::mm"} <= set(names)

        info = await learner.get_gpu_info()
        assert (info["rank"], info["device"]) == (0, device)
        assert 16 * 2 * 2048**2 < info["memory_bytes"] <= info["peak_memory_bytes"]
        assert 0 < await learner.get_free_memory_bytes() < await learner.get_total_memory_bytes()
        assert (await learner.report_device_id())[:4] == ("CPU-" if device == "cpu" else "GPU-")
        ip, index = await learner.report_node_ip_and_gpu_id()
        assert (ip, index is None) == ("127.0.0.1", device == "cpu")
        with pytest.raises(UsageError, match="only a language model"):
            await learner.get_reference_policy_logprobs(data={"input_ids": [[1]]})
        with pytest.raises(TypeError, match="data"):
            await learner.get_reference_policy_logprobs()

        address = await learner.get_zmq_address()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncrl.pull_weights(address, newer_than=2), 0.2)
        await trainer.run(steps=64)
        pulled = await asyncrl.pull_weights(await learner.get_zmq_address(), newer_than=2)
        np.testing.assert_equal(tuple(pulled), tuple(await trainer.policy.state()))

        process.suspend()
        assert not await learner.is_alive()
        process.resume()
        assert await learner.is_alive()
        await learner.finish_training()
        await learner.reset_peak_memory_stats()
        assert (await learner.get_gpu_info())["peak_memory_bytes"] < info["peak_memory_bytes"]
        with pytest.raises(UsageError, match="finished its training"):
            await trainer.run()

        assert [await learner.shutdown(), await learner.shutdown(), await learner.is_alive()] == [
            1,
            1,
            0,
        ]
        assert (process.is_running(), balances(trainer.stats())) == (False, True)
        with pytest.raises(asyncrl.UnavailableError, match="get_zmq_address"):
            await asyncrl.pull_weights(address)
        with pytest.raises(ProcessError, match="was shut down"):
            await learner.get_gpu_info()
        await trainer.save(tmp_path / "last")
    np.testing.assert_equal(asyncrl.load(tmp_path / "last").weights, pulled.weights)
    assert not left()


BROADCAST = """
    import asyncio
    import numpy as np, pytest
    import asyncrl

    def receive():
        with asyncrl.WeightReceiver("127.0.0.1", 29400, rank=2, world_size=3) as receiver:
            weights, version = receiver.receive()
            return (weights, version), receiver.receive()

    async def main():
        algorithm = asyncrl.PPO(batch_size=64, epochs=1)
        model = asyncrl.Model(hidden=(1100, 1100))  # a layer is larger than a bucket
        options = {"model": model, "processes": 0, "learners": 2}
        async with asyncrl.Trainer("CartPole-v1", algorithm, **options) as trainer:
            learner, sent = trainer.learner, []
            assert [(await each.get_gpu_info())["rank"] for each in trainer.learners] == [0, 1]
            with pytest.raises(asyncrl.UnavailableError, match="not all 3 ranks came"):
                await learner.init_collective("127.0.0.1", 29401, 3, train_world_size=2, timeout=1)
            receiving = asyncio.create_task(asyncio.to_thread(receive))
            await learner.init_collective("127.0.0.1", 29400, world_size=3, train_world_size=2)
            for expected in range(2):
                version = await learner.broadcast_weights()
                assert version == expected
                sent.append(tuple(await trainer.policy.state()))
                await trainer.run(steps=64)
            np.testing.assert_equal([tuple(state) for state in await receiving], sent)
            with pytest.raises(asyncrl.UnavailableError, match="another rank has ended"):
                await learner.broadcast_weights()
            assert (await trainer.run(steps=64)).restarts == 0
            print("done")

    asyncio.run(main())
"""


def test_two_learners_broadcast_to_another_process_and_train_on_when_it_has_left(tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(BROADCAST))
    assert run_isolated(tmp_path, "script.py") == "done\n"
