"""What an episode is started with."""

from dataclasses import dataclass

from asyncrl.errors import SettingsError, require_number, require_one_of

USUAL_TTL = 60.0
LONGEST_WAIT = 365 * 24 * 3600
MAX_ID_LENGTH = 256
LARGEST_REWARD = 1e12  # so that the squares of their gradients stay within a float32


@dataclass(frozen=True, slots=True)
class Terms:
    id: str | None = None
    ttl: float = USUAL_TTL
    default_reward: float | None = None
    reward_wait: float | None = None
    record: bool = True

    def __post_init__(self) -> None:
        if self.id is not None:
            require_id(self.id)
        require_number("ttl", self.ttl, 0, LONGEST_WAIT, above=0)
        if self.reward_wait is not None:
            require_number("reward_wait", self.reward_wait, 0, LONGEST_WAIT, above=0)
        if self.default_reward is not None:
            require_number("default_reward", self.default_reward, -LARGEST_REWARD, LARGEST_REWARD)
        require_one_of("record", self.record, (True, False))
        for name in ("ttl", "default_reward", "reward_wait"):
            if (number := getattr(self, name)) is not None:
                object.__setattr__(self, name, float(number))

    @property
    def wait(self) -> float:
        """Seconds that a decision waits for its reward."""
        return self.reward_wait or self.ttl


def require_id(id: object) -> None:
    if not isinstance(id, str) or not 0 < len(id) <= MAX_ID_LENGTH or not id.isprintable():
        raise SettingsError(
            f"an episode's id is printable text of 1 to {MAX_ID_LENGTH} characters, not {id!r:.80}"
        )
