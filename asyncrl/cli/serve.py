"""`asyncrl serve` and `asyncrl keygen`."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn

import anyio
from cyclopts import Parameter

from asyncrl.cli.signals import run_until_interrupted
from asyncrl.episodes.desk import Desk
from asyncrl.errors import AsyncRLError
from asyncrl.models.checkpoint import Checkpoint, file_at
from asyncrl.options import Limits
from asyncrl.remote.server import Server
from asyncrl.reporting.progress import logger
from asyncrl.serving.async_policy import OwnPolicy
from asyncrl.wire.keys import ServerKeys, generate

POLL_SECONDS = 0.25


def serve(
    checkpoint: Path, /, *, address: str = "tcp://127.0.0.1:5555", keys: Path | None = None
) -> None:
    """Answer asyncrl.connect's clients with a saved policy, and with each newer one.

    Parameters
    ----------
    checkpoint
        A checkpoint file or a run folder. It is read again whenever it changes.
    address
        Where to listen: tcp://HOST:PORT, with * for any port, or ipc://PATH.
    keys
        The server's file from asyncrl keygen, which any address but loopback needs.
    """
    file, log = file_at(checkpoint), logger()
    known = None if keys is None else ServerKeys.read(keys)
    seen, saved = _identity(file), Checkpoint.read(file)
    policy = OwnPolicy(saved.tried_policy())
    policy.runner.version = saved.version

    async def listen() -> None:
        async with Server.open(Desk(policy, Limits()), address, known) as server:
            log.info("serving", address=server.address, version=saved.version)
            await _follow(policy, file, seen, log)

    run_until_interrupted(listen())


async def _follow(policy: OwnPolicy, file: Path, seen: object, log: Any) -> NoReturn:
    while True:
        await anyio.sleep(POLL_SECONDS)
        if (found := _identity(file)) in (seen, None):
            continue
        seen = found
        try:
            await policy.load_record(file)
            log.info("loaded", version=policy.runner.version)
        except AsyncRLError as error:
            log.warning("kept the last weights", cause=str(error))


def _identity(file: Path) -> object:
    with suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None


def keygen(
    folder: Path = Path("keys"),
    /,
    *,
    clients: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
    actors: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
) -> None:
    """Make the keys of a server and of the clients and actors that it admits, or add to them.

    Parameters
    ----------
    folder
        Where to keep the files.
    clients
        A name for each new client. With no names at all, one is called client.
    actors
        A name for each new key of `asyncrl actor`.
    """
    server, *others = generate(
        folder.expanduser(), clients or (() if actors else ["client"]), actors
    )
    print(
        f"For the server: --keys {shlex.quote(str(server))}, or listen(..., keys={str(server)!r})"
    )
    for file in others:
        use = f"asyncrl.connect(..., keys={str(file)!r})"
        if file.stem in actors:
            use = f"asyncrl actor ... --keys {shlex.quote(str(file))}"
        print(f"For {file.stem}: {use}")
