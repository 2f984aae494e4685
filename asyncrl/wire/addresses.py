"""Which addresses may be used, and when they need keys."""

import ipaddress
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import zmq

from asyncrl.errors import SettingsError
from asyncrl.wire.keys import ServerKeys
from asyncrl.wire.socket import Socket

ANY_LOCAL_PORT = "tcp://127.0.0.1:*"
IPC = "ipc://"
ANY_HOST = ("*", "0.0.0.0", "[::]")
MAX_FOLDER_BYTES = 64  # an ipc path can have about 100

_TCP = re.compile(r"tcp://(\[[\da-fA-F:.]+\]|[a-zA-Z\d][a-zA-Z\d_.-]*|\*):(\d{1,5}|\*)", re.ASCII)


def checked(address: object, has_keys: bool, *, listens: bool) -> str:
    """The address as libzmq takes it. One that leaves this machine needs keys."""
    text = address if isinstance(address, str) else ""
    if text.startswith(IPC) and text.isprintable() and text != IPC:
        path = os.path.abspath(os.path.expanduser(text.removeprefix(IPC)))
        if len(os.fsencode(path)) > zmq.IPC_PATH_MAX_LEN:
            raise SettingsError(f"an ipc path has at most {zmq.IPC_PATH_MAX_LEN} bytes: {path}")
        return IPC + path
    found = _TCP.fullmatch(text)
    if found is None or int(found[2].replace("*", "0")) > 65535:
        raise SettingsError(
            f"an address is like tcp://127.0.0.1:5555 or ipc:///run/policy, not {address!r:.80}"
        )
    host, port = "127.0.0.1" if found[1] == "localhost" else found[1], found[2]
    if not listens and (host == "*" or not port.strip("*0")):
        raise SettingsError(f"{address} is for listening; connect to a host and a port")
    if not has_keys and not is_loopback(host):
        raise SettingsError(
            f"{address} is not a loopback address, so it needs keys; make them with "
            f"asyncrl keygen, and pass the {'server' if listens else 'client'}'s file as keys"
        )
    return f"tcp://{host}:{port}"


def host_of(address: str) -> str:
    """Empty for ipc."""
    return found[1] if (found := _TCP.fullmatch(address)) else ""


def at_host(address: str, host: str) -> str:
    """The address, with this host if it is for any."""
    return address.replace(own, host, 1) if (own := host_of(address)) in ANY_HOST else address


def reachable(listed: Iterable[str], lister: str, has_keys: bool) -> list[str]:
    """Those of a server's addresses that a peer may connect to, which knows it as `lister`."""
    addresses, host = [], host_of(lister)
    for address in listed:
        with suppress(SettingsError):
            address = checked(at_host(address, host), has_keys, listens=False)
            if is_local(lister) or not is_local(address):
                addresses.append(address)
    return addresses


def is_local(address: str) -> bool:
    return address.startswith(IPC) or is_loopback(host_of(address))


def temporary_folder() -> str:
    """The system's, if its path is short enough for ipc."""
    return "/tmp" if len((own := tempfile.gettempdir()).encode()) > MAX_FOLDER_BYTES else own


@contextmanager
def private_folder() -> Iterator[str]:
    """A temporary one, for this user alone."""
    folder = tempfile.mkdtemp(prefix="asyncrl-", dir=temporary_folder())
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def listening(
    address: str, keys: ServerKeys | None, frame_bytes: int, backlog: int
) -> Iterator[Socket]:
    """A bound socket. An ipc path is for this user alone, and is removed afterwards."""
    address = checked(address, keys is not None, listens=True)
    path = Path(address.removeprefix(IPC)) if address.startswith(IPC) else None
    if path is not None and os.path.lexists(path) and not is_abandoned(path):  # libzmq takes any
        raise SettingsError(f"can't listen on {address}: the path is in use")
    try:
        bound = Socket.bind(address, keys, frame_bytes, backlog)
    except zmq.ZMQError as error:
        raise SettingsError(
            f"can't listen on {address}: {zmq.strerror(error.errno or 0)}"
        ) from None
    with closing(bound):
        try:
            if path is not None:
                path.chmod(0o600)
            yield bound
        finally:
            if path is not None:
                path.unlink(missing_ok=True)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return False


def is_abandoned(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except OSError as error:
            return isinstance(error, ConnectionRefusedError) and path.is_socket()
    return False
