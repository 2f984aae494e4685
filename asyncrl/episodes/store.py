"""A desk's episodes as plain data, to outlast a restart. See docs/checkpoints.md."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from asyncrl.arrays import Array
from asyncrl.episodes.desk import Desk
from asyncrl.episodes.story import EpisodeContext, Step, Story
from asyncrl.episodes.terms import Terms

PLAIN = ("key", "ending", "expires", "unrecorded", "lingers", "total", "is_scored")
STEP = [field.name for field in fields(Step)]


def pack_episodes(desk: Desk) -> dict[str, Any]:
    books, actions = desk.books, desk.layout.actions

    def pack_step(step: Step) -> dict[str, Any]:
        arrays = {
            "row": step.row.tobytes(),
            "sample": step.sample.astype(actions.sample_dtype).tobytes(),
            "reached": None if step.reached is None else step.reached.tobytes(),
        }
        return {name: getattr(step, name) for name in STEP} | arrays

    def pack(story: Story) -> dict[str, Any]:
        steps = {step.index: step for step in story.held} | story.unsettled
        return {name: getattr(story, name) for name in PLAIN} | {
            "terms": asdict(story.terms),
            "is_open": story.key in books.open,
            "context": story.context,
            "state": None if story.state is None else story.state.tobytes(),
            "steps": [pack_step(step) for step in steps.values()],
            "unsettled": list(story.unsettled),
        }

    # The open ones go oldest first, so that an id leads to the newest again.
    stories = dict.fromkeys([*books.open.values(), *books.holding])
    return {"now": books.now, "episodes": [pack(story) for story in stories]}


def unpack_episodes(desk: Desk, content: Mapping[str, Any]) -> None:
    """Fill an unused desk. The episodes' clock goes on from where it stopped."""
    books, layout, actions = desk.books, desk.layout, desk.layout.actions
    books.epoch += books.now - content["now"]

    def row(data: bytes) -> Array:
        return np.frombuffer(data, layout.dtype).reshape(layout.shape)

    def unpack_step(saved: dict[str, Any]) -> Step:
        arrays: dict[str, Any] = {
            "row": row(saved["row"]),
            "sample": np.frombuffer(saved["sample"], actions.sample_dtype).reshape(
                actions.sample_shape
            ),
            "reached": saved["reached"] and row(saved["reached"]),
        }
        return Step(**saved | arrays)

    stories, recorded = [], []
    for saved in content["episodes"]:
        stories.append(story := Story(saved["key"], Terms(**saved["terms"]), books))
        vars(story).update({name: saved[name] for name in PLAIN})
        story.context = saved["context"] and EpisodeContext(*saved["context"])
        story.state = saved["state"] and np.frombuffer(saved["state"], np.float32)
        steps = {step["index"]: unpack_step(step) for step in saved["steps"]}
        story.unsettled = {index: steps[index] for index in saved["unsettled"]}
        recorded += [(s.serial, story, s) for s in steps.values() if s.serial is not None]
        if saved["is_open"]:
            story.register()
    for serial, (_, story, step) in enumerate(sorted(recorded, key=lambda each: each[0])):
        story.hold(step)
        books.pending_steps += step.reached is not None
        if step.index not in story.unsettled:
            books.order.settle(serial)
    books.steps = books.pending_steps
    for story in stories:
        story.review()
    books.stirred.set()
