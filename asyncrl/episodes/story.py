"""One episode's decisions, from when they are made until they go to the learner."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from asyncrl.arrays import Array
from asyncrl.episodes.alarm import Alarm
from asyncrl.episodes.books import Books
from asyncrl.episodes.terms import Terms
from asyncrl.errors import EpisodeError


class EpisodeContext(NamedTuple):
    step: int  # from 0
    log_prob: float
    version: int  # of the weights that decided


@dataclass(slots=True)
class Step:
    """It is complete when what followed it is known, and then settled when its reward is."""

    index: int
    row: Array
    sample: Array
    log_prob: float  # NaN unless it was drawn
    version: int
    due: float  # when it stops waiting for rewards
    serial: int | None = None  # in the order; None if it isn't recorded
    reward: float | None = None
    is_paid: bool = False  # in full
    reached: Array | None = None
    terminated: bool = False
    truncated: bool = False


class Story:
    """Every change is made without an await, so a cancelled caller can't leave half of one."""

    def __init__(self, key: int, terms: Terms, books: "Books[Story]") -> None:
        self.key = key
        self.terms = terms
        self.ending: str | None = None  # how it stopped being active
        self.alarm = Alarm()
        self.context: EpisodeContext | None = None
        self.state: Array | None = None  # recurrent, for the next decision
        self.held: deque[Step] = deque()  # those that are recorded
        self.unsettled: dict[int, Step] = {}  # by index, oldest first
        self.unrecorded = -1  # the index of the last earlier decision that nothing is kept of
        self.lingers = 0.0  # until the last of those that may yet be rewarded is due
        self.total = 0.0
        self.is_scored = False  # whether its return counts
        self.is_awaited = False  # the learner has some of it, and hasn't been told that is all
        self._books = books
        self._is_deciding = False
        self._ready = 0  # how many of `held` may go
        self._cut_at = math.inf
        self._renew()

    @property
    def name(self) -> str:
        return "the episode" if self.terms.id is None else f"episode {self.terms.id!r}"

    @property
    def latest(self) -> Step | None:
        """The decision that is not complete."""
        step = self.context and self.unsettled.get(self.context.step)
        return step if step and step.reached is None else None

    @property
    def is_active(self) -> bool:
        return self.ending is None and (self._is_deciding or self._books.now < self.expires)

    def touch(self) -> None:
        """Begin a call that needs it to be active."""
        self.catch_up()
        if self.ending is not None:
            raise EpisodeError(f"{self.name} {self.ending}; start a new one")
        self._renew()

    @contextmanager
    def deciding(self) -> Iterator[None]:
        """The application is waiting for us, and not the reverse, so it can't expire meanwhile."""
        if self._is_deciding:
            raise EpisodeError(f"{self.name} is in a call of act already; await that first")
        self._is_deciding = True
        try:
            yield
        finally:
            self._is_deciding = False
            self._renew()

    def register(self) -> None:
        """Let calls find it."""
        self._books.open[self.key] = self
        if self.terms.id is not None:
            self._books.named[self.terms.id] = self

    def decide(
        self, row: Array, sample: Array, log_prob: float, version: int, is_drawn: bool
    ) -> None:
        books, previous = self._books, self.latest
        index = decisions(self.context)
        due = books.now + self.terms.wait
        step = Step(index, row, sample, log_prob if is_drawn else math.nan, version, due)
        if self.terms.record and books.has_room():
            self.hold(step)
        elif self.terms.record:
            books.drop("backlog")
        self.unsettled[index], self.context = step, EpisodeContext(index, log_prob, version)
        if previous is not None and previous.serial is None:
            self.unrecorded = self.unsettled.pop(previous.index).index
            self.lingers = self.lingers if previous.is_paid else previous.due
        elif previous is not None:
            self._complete(previous, row, truncated=step.serial is None)
        self.review()

    def hold(self, step: Step) -> None:
        step.serial = self._books.order.join(self, step.log_prob)
        self.held.append(step)
        self._books.held += 1
        self._books.holding.add(self)

    def reward(self, reward: float, index: int | None, final: bool) -> None:
        self.catch_up()
        made = decisions(self.context)
        index = made - 1 if index is None else index
        if not 0 <= index < made:
            raise EpisodeError(f"{self.name} has made {made} decisions, so none is there to reward")
        step = self.unsettled.get(index)
        if step is None and index <= self.unrecorded and self.key in self._books.open:
            self.total += reward
            return
        if step is None or self._books.now >= step.due:
            raise EpisodeError(
                f"decision {index} of {self.name} takes no more rewards: it has had its last "
                f"(see final=False), has waited {self.terms.wait:g} s, or was dropped"
            )
        step.reward, step.is_paid = (step.reward or 0.0) + reward, final
        self.total += reward
        self._renew()
        self._settle(step)
        self.review()

    def override(self, sample: Array) -> None:
        self.touch()
        if (step := self.latest) is None:
            raise EpisodeError(f"{self.name} has made no decision to override")
        step.sample, step.log_prob = sample, math.nan

    def end(self, reached: Array | None, truncated: bool, how: str = "has ended") -> None:
        self.ending, step = how, self.latest
        if step is not None:
            self.is_scored, step.terminated = self.terms.record, not truncated
            self._complete(step, step.row if reached is None else reached, truncated)
        self.review()

    def leave(self, how: str = "was left") -> None:
        """Stop without an end. With a default reward, that is an outcome like any other."""
        if self.ending is None and self.terms.default_reward is not None:
            self.end(None, False, how)
        elif self.ending is None:
            self.abort(False, how)

    def abort(self, discard: bool, how: str = "was aborted") -> None:
        if self.ending is not None:
            return
        self.ending, books = how, self._books
        if (step := self.latest) is not None:
            self._close(step)
            if step.serial is not None:
                self.held.pop()
                books.held -= 1
                books.drop("unresolved")
        if discard:
            for step in list(self.unsettled.values()):
                self._close(step)
            books.drops["discarded"] += len(self._take(len(self.held)))
        if self.held:
            self.held[-1].truncated = True
        self._ripen()
        self.review()

    def cut(self, length: int) -> list[Step]:
        """Its next segment, if one is due."""
        books, held = self._books, self.held
        count = min(self._ready, length)
        while count < min(len(held), length) and not (count and held[count - 1].truncated):
            step = held[count]
            if step.index in self.unsettled or (step.serial or 0) >= books.order.passed:
                break
            count += 1
        steps, self._ready = [], count
        if count:
            self._cut_at = min(self._cut_at, books.now + books.patience)
            last = held[count - 1]
            if count == length or last.truncated or last.terminated or books.now >= self._cut_at:
                steps, self.is_awaited = self._take(count), not last.truncated
        elif self.ending is not None and self.is_awaited and not held:
            self.is_awaited = False
            books.closed_streams.append(-self.key)
        self.review()
        return steps

    def catch_up(self) -> None:
        """Do what the time that has passed calls for."""
        now = self._books.now
        if now < self.alarm.at:
            return
        self.alarm.silence()
        if self._is_deciding:
            self._renew()
        if now >= self.expires:
            self.leave(f"expired after {self.terms.ttl:g} s without a call")
        for step in list(takewhile(lambda step: now >= step.due, self.unsettled.values())):
            self._settle(step)
        if now >= self._cut_at:
            self._ripen()
        self.review()

    def review(self) -> None:
        """End every change: be in the registers that it belongs in, and set the alarm."""
        books, deadline = self._books, math.inf
        if self.ending is None:
            deadline = self.expires
        elif books.now < self.lingers:
            deadline = self.lingers
        elif not self.unsettled and self.key in books.open:
            del books.open[self.key]
            if self.terms.id is not None and books.named.get(self.terms.id) is self:
                del books.named[self.terms.id]
            if self.is_scored:
                books.episodes += 1
                books.recent_returns.append(self.total)
        oldest = next(iter(self.unsettled.values()), None)
        if oldest is not None and oldest.reached is not None:
            deadline = min(deadline, oldest.due)
        if self not in books.ripe:
            deadline = min(deadline, self._cut_at)
        if not self.held:
            books.holding.discard(self)
            if not self.is_awaited:
                books.ripe.pop(self, None)
        if self.ending is None and self.terms.record and self.context and self.context.step:
            books.under_way.add(self)
        else:
            books.under_way.discard(self)
        self.alarm.ring_by(deadline, books.now, self.catch_up)

    def _renew(self) -> None:
        self.expires = self._books.now + self.terms.ttl

    def _ripen(self) -> None:
        self._books.ripe[self] = None
        self._books.stirred.set()

    def _complete(self, step: Step, reached: Array, truncated: bool) -> None:
        step.reached, step.truncated = reached, truncated
        if step.serial is not None:
            self._books.steps += 1
            self._books.pending_steps += 1
        self._settle(step)

    def _settle(self, step: Step) -> None:
        if step.reached is None or not (step.is_paid or self._books.now >= step.due):
            return
        if step.reward is None:
            is_last = self.is_scored and self.context and step.index == self.context.step
            step.reward = (is_last and self.terms.default_reward) or 0.0
            self.total += step.reward
        self._close(step)

    def _close(self, step: Step) -> None:
        del self.unsettled[step.index]
        if step.serial is not None:
            self._books.order.settle(step.serial)
            self._ripen()

    def _take(self, count: int) -> list[Step]:
        self._books.held -= count
        self._books.pending_steps -= count
        self._ready, self._cut_at = 0, math.inf
        return [self.held.popleft() for _ in range(count)]


def decisions(latest: EpisodeContext | None) -> int:
    """How many an episode has made."""
    return 0 if latest is None else latest.step + 1
