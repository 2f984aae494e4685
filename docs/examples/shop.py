"""A web shop that learns which offer to show, from its own requests.

In one process:     uvicorn shop:app
With four workers:  python shop.py &  uvicorn shop:worker --workers 4
"""

import asyncio
import os
import signal
import uuid
from contextlib import asynccontextmanager
from typing import Annotated

import gymnasium
from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import JSONResponse
from gymnasium.spaces import Box, Discrete
from pydantic import Field

import asyncrl

ADDRESS = os.environ.get("SHOP_TRAINER", "tcp://127.0.0.1:5555")
SECONDS_TO_BUY = 1
BESTSELLER = 0


class Rehearsal(gymnasium.Env):
    """A model of a customer, for actors to practise on. Without one, use asyncrl.Spaces."""

    observation_space = Box(0, 1, (3,))  # how much they like each offer
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.taste = self.np_random.dirichlet([0.3] * 3).astype("float32")
        return self.taste, {}

    def step(self, offer):
        return self.taste, float(self.np_random.random() < self.taste[offer]), True, False, {}


def make_trainer():
    return asyncrl.Trainer(Rehearsal, actors=0, processes=1, run_dir="shop-run", resume=True)


shop, admin = APIRouter(), APIRouter()


@shop.post("/offer")
async def offer(taste: list[Annotated[float, Field(ge=0, le=1)]], request: Request):
    # A customer who never comes back to buy is a reward of 0.
    episode = await request.state.host.start_episode(
        id=uuid.uuid4().hex, ttl=SECONDS_TO_BUY, default_reward=0
    )
    return {"offer": int(await episode.act(taste)), "visit": episode.id}


@shop.post("/buy/{visit}")
async def buy(visit: str, request: Request):
    try:
        episode = await request.state.host.find_episode(visit)
        await episode.reward(1)
        await episode.end()
    except (asyncrl.EpisodeError, asyncrl.UnavailableError):  # the sale stands all the same
        return {"learned": False}
    return {"learned": True}


@admin.put("/actors/{count}")  # a real service would keep these from the public
async def scale(count: int, request: Request):
    await request.state.host.scale(count)
    return request.state.host.stats().figures()


@admin.put("/training/{on}")
async def train(on: bool, request: Request):
    if on and request.app.state.training.done():
        request.app.state.training = asyncio.create_task(request.state.host.run())
    elif not on:
        request.state.host.stop()
        await request.app.state.training
    return request.state.host.stats().figures()


@asynccontextmanager
async def own_trainer(app):
    async with make_trainer() as trainer:  # leaving this ends the run, and saves open episodes
        app.state.training = asyncio.create_task(trainer.run())
        yield {"host": trainer}
    await app.state.training


@asynccontextmanager
async def remote_trainer(app):
    async with asyncrl.connect(ADDRESS, timeout=0.25, fallback=BESTSELLER) as client:
        yield {"host": client}


async def refuse(request, error):
    return JSONResponse({"error": str(error)}, 422 if isinstance(error, ValueError) else 503)


app = FastAPI(lifespan=own_trainer, exception_handlers={asyncrl.AsyncRLError: refuse})
app.include_router(shop)
app.include_router(admin)
worker = FastAPI(lifespan=remote_trainer, exception_handlers={asyncrl.AsyncRLError: refuse})
worker.include_router(shop)


async def train_for_workers():
    async with make_trainer() as trainer:
        training = trainer.run()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, trainer.stop)
        print("listening on", await trainer.listen(ADDRESS), flush=True)
        await training


if __name__ == "__main__":
    asyncio.run(train_for_workers())
