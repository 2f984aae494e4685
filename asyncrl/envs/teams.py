"""PettingZoo's parallel envs, behind the interface that actors step."""

from collections.abc import Hashable, Mapping
from typing import Any

from asyncrl.arrays import Array
from asyncrl.envs.adapters import Options, opening, reset, resolved
from asyncrl.envs.board import Board
from asyncrl.envs.layout import CENTRAL
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import ObservationError, SettingsError

ByAgent = Mapping[Hashable, Any]


class TeamEnv:
    """Each possible agent has a row, and an episode of its own between joining and leaving."""

    def __init__(self, env: Any, board: Board, first_row: int, options: Options) -> None:
        self._env = env
        self._board = board
        self._first_row = first_row
        self._options = options
        self._rows = {agent: row for row, agent in enumerate(env.possible_agents, first_row)}
        self._playing: dict[Hashable, int] = {}

    async def reset(self, seed: int | None, rows: int | None = None) -> None:
        observations, infos = opening(await resolved(reset(self._env, self._options, seed)))
        self._playing = {}
        self._admit(self._env.agents, observations, infos, await self._shared())
        if not self._playing:
            raise ObservationError("it has no agents after a reset")

    async def step(self, actions: Array) -> None:
        board, acted = self._board, self._playing.copy()
        chosen = {agent: actions[row - self._first_row] for agent, row in acted.items()}
        observations, rewards, terminations, truncations, infos = await resolved(
            self._env.step(chosen)
        )
        shared, present = await self._shared(), set(self._env.agents)
        for agent, row in acted.items():
            reward, terminated = rewards.get(agent, 0), terminations.get(agent, False)
            truncated = truncations.get(agent, False) or agent not in present
            if agent in observations:
                info = infos.get(agent, {}) | shared
                board.step(row, (observations[agent], reward, terminated, truncated, info))
            elif terminated or truncated:
                board.end_unobserved(row, reward, terminated)
            else:
                raise ObservationError(f"agent {agent!r} is still playing, but has no observation")
            if terminated or truncated:
                del self._playing[agent]
        joining = [
            agent
            for agent in self._env.agents
            if not (agent in acted or terminations.get(agent) or truncations.get(agent))
        ]
        self._admit(joining, observations, infos, shared)

    def finish(self, result: None) -> bool:
        return not self._playing

    async def restart(self) -> None:
        await self.reset(None)

    def _admit(
        self, agents: list[Hashable], observations: ByAgent, infos: ByAgent, shared: dict[str, Any]
    ) -> None:
        for agent in agents:
            if agent not in self._rows or agent not in observations:
                raise ObservationError(
                    f"agent {agent!r} joined, so it must be in possible_agents and be observed"
                )
            row = self._playing[agent] = self._rows[agent]
            info = infos.get(agent, {}) | shared
            self._board.start(row, self._board.conform(row, observations[agent], info))

    async def _shared(self) -> dict[str, Any]:
        """What every agent's info gains."""
        if self._board.layout.central is None:
            return {}
        return {CENTRAL: await resolved(self._env.state())}


def team_spaces(env: Any) -> Spaces:
    if hasattr(env, "agent_iter"):
        raise SettingsError(
            "it is a turn-based (AEC) PettingZoo env; use its parallel_env(), or convert it with "
            "pettingzoo.utils.aec_to_parallel"
        )
    first, *others = env.possible_agents
    spaces = Spaces(env.observation_space(first), env.action_space(first))
    for agent in others:
        if (own := Spaces(env.observation_space(agent), env.action_space(agent))) != spaces:
            raise SettingsError(
                f"its agents share one policy, but {first!r} has {spaces}, and {agent!r} has "
                f"{own}; pad them to the same spaces, as SuperSuit's pad_observations_v0 and "
                "pad_action_space_v0 do"
            )
    return spaces
