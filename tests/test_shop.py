"""The manual's web shop, under uvicorn."""

import asyncio
import os
import signal
import subprocess

import aiohttp
import psutil

from asyncrl.models.checkpoint import Checkpoint
from benchmarks.serving.shop import EXAMPLES, put, uvicorn
from docs.examples.customers import visit_shop
from tests.toys import start_python

QUIET = {"stderr": subprocess.PIPE, "text": True}


async def sells_well(url):
    """The best offers sell three times in four, and random or fixed ones once in three."""
    async with asyncio.timeout(90):
        while (await visit_shop(url, 1, per_second=600))[0] < 0.6:
            pass


def shut_down(server, times):
    family = psutil.Process(server.pid).children(recursive=True)
    server.terminate()
    log = server.communicate()[1]
    assert log.count("Application shutdown complete") == times
    assert "Traceback" not in log
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(family, 5)[1])


async def test_it_learns_while_it_serves_and_shuts_down_cleanly(tmp_path):
    with uvicorn("shop:app", tmp_path, **QUIET) as (url, server):
        async with aiohttp.request("POST", f"{url}/offer", json=[1, 2]) as response:
            assert response.status == 422
        await sells_well(url)
        figures = await put(f"{url}/actors/3")
        assert (figures["actors"], figures["dropped_steps"]) == (3, 0)
        shut_down(server, 1)
    assert Checkpoint.read(tmp_path / "shop-run").about["updates"] >= figures["updates"]


async def test_four_workers_go_on_answering_while_their_trainer_restarts(tmp_path):
    variables = {"SHOP_TRAINER": f"ipc://{tmp_path}/trainer"}
    options = {"env": os.environ | variables, **QUIET}
    with uvicorn("shop:worker", tmp_path, "--workers=4", **options) as (url, server):
        for life in range(2):
            with start_python(tmp_path, EXAMPLES / "shop.py", env=variables) as trainer:
                try:
                    await sells_well(url)  # which also fails on any error status
                finally:
                    trainer.send_signal(signal.SIGTERM)
                await visit_shop(url, 1)
                assert (trainer.communicate()[1], trainer.returncode) == ("", 0)
            if life == 0:
                assert (tmp_path / "shop-run/episodes.msgpack").exists()
                assert (await visit_shop(url, 1))[0] < 0.5  # the fallback
        shut_down(server, 4)
