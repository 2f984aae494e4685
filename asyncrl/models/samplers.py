"""From a distribution's parameters to samples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from asyncrl.arrays import Array, every
from asyncrl.envs.actions import Actions
from asyncrl.errors import PolicyError, require_number, require_one_of
from asyncrl.models.config import Head

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
# The logit of a masked action. It swallows any noise and any log(n) that is added to it, so a
# choice with nothing allowed takes its first value, with a log-probability of exactly 0.
FORBIDDEN = -1e30
LOG_STD_RANGE = (-10.0, 2.0)  # of a squashed head
STEERING = ("epsilon", "epsilon_spread")  # the weights that `steer` reads
PERSISTENCE, REMEMBERED_LOTS = 2 / 3, 4093  # the chance at an epsilon of 1; a prime
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # the fractions of its multiples are spread evenly


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """How a request that isn't deterministic is answered. By default, as in training."""

    argmax: bool = False  # choices take their likeliest value, and are not drawn from the softmax
    epsilon: float = 0.0  # the chance that a choice is instead uniform over its allowed values
    noise: float = 1.0  # scales the standard deviation of real actions

    def __post_init__(self) -> None:
        require_one_of("argmax", self.argmax, (True, False))
        require_number("epsilon", self.epsilon, 0, 1)
        require_number("noise", self.noise, 0)


class Dice:
    """Draws samples. Parameters are logits, then means, then log standard deviations."""

    def __init__(self, actions: Actions, sampler: Sampler, seed: int | None) -> None:
        self._actions = actions
        self._sampler = sampler
        self._rng = np.random.default_rng(seed)

    def steer(self, weights: Mapping[str, Array], streams: Array | None) -> None:
        """Take what the next rolls need from a policy's weights, and from which envs they serve."""

    def decide(
        self, parameters: Array, allowed: Array | None, explore: Array | None
    ) -> tuple[Array, Array, Array]:
        """Mask the parameters in place, and `roll`. Also returns the samples as actions."""
        if allowed is not None:
            parameters[:, : self._actions.logits][~allowed] = FORBIDDEN
        samples, log_probs = self.roll(parameters, explore)
        _require_finite(log_probs)
        return samples, log_probs, self._actions.from_samples(samples)

    def roll(self, parameters: Array, explore: Array | None) -> tuple[Array, Array]:
        """Samples and their log-probabilities. Rows where `explore` ([n, 1]) is 0 get the mode."""
        pieces = []
        for width, size, span, _ in self._actions.choices:
            if width == 1:
                pieces.append(self._choose(parameters[:, span], explore))
                continue
            each = None if explore is None else explore.repeat(width, 0)
            indices, log_probs = self._choose(parameters[:, span].reshape(-1, size), each)
            pieces.append((indices.reshape(-1, width), log_probs.reshape(-1, width).sum(1)))
        if self._actions.reals:
            pieces.append(self._draw(parameters[:, self._actions.logits :], explore))
        if len(pieces) == 1:
            return pieces[0]
        samples = np.column_stack([samples for samples, _ in pieces]).astype(np.float32)
        return samples, np.sum([log_probs for _, log_probs in pieces], 0)

    def _choose(self, logits: Array, explore: Array | None) -> tuple[Array, Array]:
        if self._sampler.argmax or self._sampler.epsilon:
            logits = self._reshaped(logits, explore)
        noise = self._rng.gumbel(size=logits.shape)
        indices = (logits + (noise if explore is None else explore * noise)).argmax(1)
        return indices, logits[np.arange(len(indices)), indices] - np.logaddexp.reduce(logits, 1)

    def _reshaped(self, logits: Array, explore: Array | None) -> Array:
        """The logits of the distribution that the sampler really draws from."""
        if self._sampler.argmax:
            own = np.arange(logits.shape[1]) == logits.argmax(1, keepdims=True)
        else:
            own = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
        allowed, epsilon = logits > FORBIDDEN / 2, self._sampler.epsilon
        uniform = allowed / np.maximum(allowed.sum(1, keepdims=True), 1)
        chances = allowed * (1 - epsilon) * own + epsilon * uniform
        mixed = np.log(chances, out=np.full(chances.shape, FORBIDDEN), where=chances > 0)
        return mixed if explore is None else np.where(explore, mixed, logits)

    def _draw(self, parameters: Array, explore: Array | None) -> tuple[Array, Array]:
        mean, log_std = parameters[:, : self._actions.reals], parameters[:, self._actions.reals :]
        if not self._sampler.noise:
            return mean, 0 * mean.sum(1)  # which passes on a NaN
        if self._sampler.noise != 1:
            log_std = log_std + math.log(self._sampler.noise)
        std = np.exp(log_std)
        spread = std if explore is None else explore * std
        samples = mean + spread * self._rng.standard_normal(mean.shape, np.float32)
        noise = (samples - mean) / std  # after rounding, as the learner will find it
        return samples, (-0.5 * noise * noise - log_std - LOG_SQRT_2PI).sum(1)


class SquashedDice(Dice):
    """Passes its Gaussian samples through tanh."""

    def _draw(self, parameters: Array, explore: Array | None) -> tuple[Array, Array]:
        unbounded, log_probs = super()._draw(parameters, explore)
        if self._sampler.noise:
            log_slopes = 2 * (math.log(2) - unbounded - np.logaddexp(0, -2 * unbounded))
            log_probs -= log_slopes.sum(1)
        return np.tanh(unbounded), log_probs


class GreedyDice(Dice):
    """Takes the action of the highest value, or with a chance of epsilon, any allowed one.

    An env's random choice tends to last while epsilon is high, since dithering at every step goes
    nowhere (Dabney et al. 2021, "Temporally-extended epsilon-greedy exploration").
    """

    _epsilon: Array | float = 0.0
    _streams: Array | None = None

    def __init__(self, actions: Actions, sampler: Sampler, seed: int | None) -> None:
        super().__init__(actions, sampler, seed)
        self._lots = self._rng.random(REMEMBERED_LOTS)  # the last of each stream

    def steer(self, weights: Mapping[str, Array], streams: Array | None) -> None:
        self._streams = streams
        if self._sampler.argmax or self._sampler.epsilon:
            self._epsilon = self._sampler.epsilon
            return
        self._epsilon, spread = (float(weights[name]) for name in STEERING)
        if spread and streams is not None:
            self._epsilon = self._epsilon ** (1 + spread * (streams * GOLDEN_RATIO % 1))

    def decide(
        self, parameters: Array, allowed: Array | None, explore: Array | None
    ) -> tuple[Array, Array, Array]:
        _require_finite(parameters)
        epsilon, options = self._epsilon, parameters.shape[1]
        if allowed is not None:
            parameters[~allowed] = FORBIDDEN
            options = np.maximum(allowed.sum(1), 1)
        chosen = best = parameters.argmax(1)
        wanders = self._rng.random(len(best)) < epsilon
        if explore is not None:
            wanders &= explore[:, 0] > 0
        if np.count_nonzero(wanders):
            place = (self._draw_lots(len(best)) * options).astype(best.dtype)
            if allowed is not None:  # among the allowed
                place = (allowed.cumsum(1) > place[:, None]).argmax(1)
            chosen = np.where(wanders, place, best)
        by_lot = epsilon / options
        log_probs = np.log(np.where(chosen == best, 1 - epsilon + by_lot, by_lot))
        return chosen, log_probs, self._actions.from_samples(chosen)

    def _draw_lots(self, rows: int) -> Array:
        lots: Array = self._rng.random(rows)
        if self._streams is not None:
            slots = self._streams % REMEMBERED_LOTS
            lasts = self._rng.random(rows) < PERSISTENCE * self._epsilon
            lots = self._lots[slots] = np.where(lasts, self._lots[slots], lots)
        return lots


DICE: dict[Head, type[Dice]] = {
    "distribution": Dice,
    "values": GreedyDice,
    "squashed": SquashedDice,
}


def _require_finite(array: Array) -> None:
    if not every(np.isfinite(array)):
        raise PolicyError("the policy returned parameters that are not finite")
