"""Stand-ins for an env of any kind, which Gymnasium's wrappers are not."""

from typing import Any


class Proxy:
    """Passes on to the env whatever a subclass doesn't define."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)
