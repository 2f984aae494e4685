"""What crosses the private pipe between a parent and its child.

Calls go down as cloudpickle, because they carry the user's factory and algorithm. Replies come up
as msgpack, so that nothing a child sends is ever unpickled.
"""

import asyncio
import traceback
from typing import Any

import msgpack
import numpy as np
import safetensors.numpy

from asyncrl.acting.evaluation import Evaluation
from asyncrl.errors import BY_NAME, AsyncRLError, ProcessError
from asyncrl.reporting.stats import CrewReport, LearnerReport

LAST_WORDS = -1  # in place of a call's number: why the child is about to end

_RECORDS = (CrewReport, LearnerReport, Evaluation)
_ARRAY = len(_RECORDS)


class RemoteTraceback(Exception):
    """The traceback of an error in a child process, as text."""


def framed(data: bytes) -> bytes:
    return len(data).to_bytes(8, "little") + data


async def read_frame(reader: asyncio.StreamReader) -> bytes | None:
    """The next frame, or None when the other process has closed its end."""
    try:
        return await reader.readexactly(int.from_bytes(await reader.readexactly(8), "little"))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


def pack_result(call: int, result: object) -> bytes:
    return _pack([call, result, None])


def pack_error(call: int, error: Exception) -> bytes:
    name = type(error).__name__
    message, cause = str(error), error.__cause__
    if name not in BY_NAME:
        message, cause = f"a child process raised {name}: {error}", error
    trace = "".join(traceback.format_exception(cause)) if cause else ""
    return _pack([call, None, [name, message, trace]])


def unpack_reply(data: bytes) -> tuple[int, Any, AsyncRLError | None]:
    call, result, failure = _unpack(data)
    if failure is None:
        return call, result, None
    name, message, trace = failure
    error = BY_NAME.get(name, ProcessError)(message)
    error.__cause__ = RemoteTraceback("\n" + trace) if trace else None
    return call, None, error


def _pack(value: object) -> bytes:
    def record(value: Any) -> msgpack.ExtType:
        if isinstance(value, np.ndarray):
            return msgpack.ExtType(
                _ARRAY, safetensors.numpy.save({"": np.ascontiguousarray(value)})
            )
        return msgpack.ExtType(_RECORDS.index(type(value)), _pack(vars(value)))

    return msgpack.packb(value, default=record, unicode_errors="backslashreplace")


def _unpack(data: bytes) -> Any:
    def record(code: int, content: bytes) -> object:
        if code == _ARRAY:
            return safetensors.numpy.load(content)[""]
        return _RECORDS[code](**_unpack(content))

    return msgpack.unpackb(data, ext_hook=record)
