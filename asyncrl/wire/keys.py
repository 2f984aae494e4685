"""CURVE keys and their files. See docs/remote.md."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import zmq
from zmq.utils import z85

from asyncrl.errors import SettingsError
from asyncrl.files import PathLike, write_atomically

Role = Literal["clients", "actors"]  # an actor gets the weights, and a client never does
ROLES: tuple[Role, ...] = ("clients", "actors")
SERVER = "server"
MAX_FILE_BYTES = 1 << 22
_NAME = re.compile(r"\w[\w.-]{0,63}")


@dataclass(frozen=True)
class ServerKeys:
    secret: bytes = field(repr=False)  # as Z85, like the rest
    admitted: Mapping[str, bytes]  # public keys, by name

    @property
    def allowed(self) -> set[bytes]:
        return {z85.decode(key) for key in self.admitted.values()}

    @classmethod
    def read(cls, path: PathLike, role: Role = "clients") -> Self:
        with _reading(path, "a server's") as content:
            admitted = {name: _key(key) for name, key in content[role].items()}
            return cls(_key(content["secret"]), admitted)


@dataclass(frozen=True)
class ClientKeys:
    secret: bytes = field(repr=False)
    server: bytes  # its public key

    @classmethod
    def read(cls, path: PathLike) -> Self:
        with _reading(path, "a client's") as content:
            return cls(_key(content["secret"]), _key(content["server"]))


def fresh_keys() -> tuple[ServerKeys, ClientKeys]:
    """For a server and its one kind of peer, in memory only."""
    (server_public, server_secret), (public, secret) = zmq.curve_keypair(), zmq.curve_keypair()
    return ServerKeys(server_secret, {"own": public}), ClientKeys(secret, server_public)


def generate(folder: Path, clients: Sequence[str], actors: Sequence[str] = ()) -> list[Path]:
    """Add these peers to the folder's server, which is made if need be. Its file comes first."""
    names = [*clients, *actors]
    server_file, *files = (folder / f"{name}.key" for name in (SERVER, *names))
    server_secret = zmq.curve_keypair()[1]
    listed: dict[Role, dict[str, str]] = {role: {} for role in ROLES}
    for role in ROLES if server_file.exists() else ():
        server = ServerKeys.read(server_file, role)
        server_secret, listed[role] = (
            server.secret,
            {n: k.decode() for n, k in server.admitted.items()},
        )
    for name, file in zip(names, files, strict=True):
        if not _NAME.fullmatch(name) or name.lower() == SERVER:
            raise SettingsError(f"{name!r:.80} can't name a key; use letters, digits, - and _")
        if any(name in own for own in listed.values()) or file.exists() or names.count(name) > 1:
            raise SettingsError(f"{folder} has a key {name} already; choose another name")
    known = zmq.curve_public(server_secret).decode()
    for name, file in zip(names, files, strict=True):
        public, secret = (key.decode() for key in zmq.curve_keypair())
        listed["clients" if name in clients else "actors"][name] = public
        _write(file, _lines({"secret": secret, "public": public, "server": known}))
    tables = (
        f"\n[{role}]  # delete a line to revoke its key\n{_lines(listed[role])}" for role in ROLES
    )
    _write(server_file, _lines({"secret": server_secret.decode()}) + "".join(tables))
    return [server_file, *files]


def _lines(keys: Mapping[str, str]) -> str:
    """As TOML, in which no name and no Z85 text needs an escape."""
    return "".join(f'"{name}" = "{key}"\n' for name, key in keys.items())


def _write(file: Path, text: str) -> None:
    write_atomically(file, text.encode(), mode=0o600)


@contextmanager
def _reading(path: PathLike, whose: str) -> Iterator[Any]:
    """No error quotes the file, or has a cause that does."""
    if not isinstance(path, str | os.PathLike):
        raise SettingsError(f"keys must be the path of {whose} file from asyncrl keygen")
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            yield tomllib.loads(file.read(MAX_FILE_BYTES))
    except OSError as error:
        raise SettingsError(f"can't read the keys in {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        place = "".join(re.findall(r" \(at line \d+, column \d+\)$", str(error)))
        raise SettingsError(f"the key file {path} is not TOML in UTF-8{place}") from None
    except (ValueError, LookupError, AttributeError):
        raise SettingsError(f"{path} is not {whose} file as asyncrl keygen wrote it") from None


def _key(text: str) -> bytes:
    key = text.encode()
    try:
        is_whole = len(key) == 40 and zmq.curve_public(key)
    except zmq.ZMQError:
        is_whole = False
    if not is_whole:
        raise ValueError
    return key
