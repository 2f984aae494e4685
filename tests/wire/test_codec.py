import contextlib

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from asyncrl.errors import ProtocolError
from asyncrl.wire import codec
from asyncrl.wire.codec import Message, decode, encode

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
dtypes = st.sampled_from(["?", "u1", "i2", "i8", "f2", "f4", "f8"])


def over_the_wire(message):
    return [bytes(frame) for frame in encode(message)]


@seeded
@given(npst.arrays(dtypes, npst.array_shapes(min_dims=0, min_side=0)))
def test_arrays_arrive_as_they_were(array):
    for view in (array, array.T, array[::2] if array.ndim else array):
        arrived = decode(over_the_wire(Message("m", {"n": np.int64(3)}, {"a": view})))
        assert (arrived.kind, arrived["n"]) == ("m", 3)
        np.testing.assert_array_equal(arrived.arrays["a"], view, strict=True)
        assert not arrived.arrays["a"].flags.writeable


@seeded
@given(st.integers(0, 200), st.binary(max_size=3))
def test_a_damaged_header_raises_nothing_but_a_protocol_error(position, junk):
    header, frame = over_the_wire(Message("m", {"n": 1}, {"a": np.zeros((2, 3))}))
    position %= len(header)
    with contextlib.suppress(ProtocolError):
        message = decode([header[:position] + junk + header[position + 1 :], frame])
        assert sum(array.nbytes for array in message.arrays.values()) == len(frame)


@pytest.mark.parametrize(
    "frames",
    [
        [],
        [msgpack.packb(["m", {}, [["a", "|O", [1]]]]), bytes(8)],
        [msgpack.packb(["m", {}, [["a", "<f8", [2]]]]), bytes(8)],
        [msgpack.packb(["m", {}, [["a", "<f8", [-1]]]]), bytes(8)],
        [msgpack.packb(["m", {}, [["a", "<f8", [1]]]])],
        [msgpack.packb(["m", {"n": [1]}, []])],
        [msgpack.packb(["m" * codec.MAX_HEADER_BYTES, {}, []])],
        [b"\x91" * 5000],
    ],
)
def test_malformed_messages_are_refused(frames):
    with pytest.raises(ProtocolError):
        decode(frames)


def test_what_the_receiver_would_drop_is_refused_before_sending():
    huge = np.broadcast_to(np.uint8(0), (codec.MAX_FRAME_BYTES + 1,))
    with pytest.raises(ProtocolError, match="limit"):
        encode(Message("m", {}, {"a": huge}))
    with pytest.raises(ProtocolError, match="dtype"):
        encode(Message("m", {}, {"a": np.array([object()])}))
