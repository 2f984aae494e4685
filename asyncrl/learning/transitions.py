"""From runs of replayed steps to the transitions that are learned from."""

from dataclasses import dataclass

import numpy as np

from asyncrl.arrays import Array


@dataclass(frozen=True)
class Windows:
    """b runs of up to n consecutive steps, each within one episode. The arrays are copies."""

    observation: Array  # [b, ...], before the first step
    action: Array  # [b, n, ...], as sampled; past a run's end, its last one again
    reward: Array  # [b, n]; 0 past a run's end
    length: Array  # [b]
    terminated: Array  # [b], by the last step
    next_observation: Array  # [b, ...], after the last step; if that terminated, before it


@dataclass(frozen=True)
class Transitions:
    """An action's value is learned toward `reward + discount * value(next_observation)`."""

    observation: Array  # [b, ...]
    action: Array  # [b, ...]
    reward: Array  # [b]
    discount: Array  # [b]
    next_observation: Array  # [b, ...]


def n_step_transitions(windows: Windows, gamma: float) -> Transitions:
    """Sum each window's discounted rewards, and bootstrap from its end unless it terminated."""
    steps = np.arange(windows.reward.shape[1])
    weights = gamma**steps * (steps < windows.length[:, None])
    return Transitions(
        observation=windows.observation,
        action=windows.action[:, 0],
        reward=(weights * windows.reward).sum(1),
        discount=gamma**windows.length * ~windows.terminated,
        next_observation=windows.next_observation,
    )
