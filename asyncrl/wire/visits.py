"""What a learner and the actors that join it from outside agree on."""

import re
import secrets

SILENCE_SECONDS = 3.0  # after which either end takes the other for gone

_NAME = re.compile(rb"@[0-9a-f]{32}")


def new_name() -> bytes:
    return b"@" + secrets.token_hex(16).encode()


def is_name(identity: bytes) -> bool:
    """libzmq makes up others, for a connection whose name a newer one has taken over."""
    return _NAME.fullmatch(identity) is not None
