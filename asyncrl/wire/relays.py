"""Which peer on each machine gets the weights from the learner, and hands them on."""

from dataclasses import dataclass

from asyncrl.wire.codec import Message

RELAYED_BYTES = 1 << 18  # for smaller weights, a second hop costs more than a copy
PATIENCE, BYTES_PER_HELLO = 8, 1 << 23  # hellos that a peer waits, and more for large weights


@dataclass
class _Place:
    machine: object
    offer: str  # the address at which it would serve, if any
    version: int = -1
    waited: int = 0  # hellos since it last got weights, while there were newer ones


class Relays:
    """A peer that its relay leaves waiting is served by the learner, and takes the relay's job."""

    def __init__(self) -> None:
        self._places: dict[bytes, _Place] = {}
        self._chosen: dict[object, _Place] = {}  # by machine
        self._version, self._size = -1, 0

    def note_weights(self, version: int, size: int) -> None:
        self._version, self._size = version, size

    def note_hello(self, sender: bytes, hello: Message) -> None:
        if self._size < RELAYED_BYTES or not (machine := hello.fields.get("machine")):
            return
        if (place := self._places.get(sender)) is None:
            # Actors from outside and a trainer's own never serve each other.
            kin, offer = (sender[:1] == b"@", machine), str(hello.fields.get("relay", ""))[:200]
            place = self._places[sender] = _Place(kin, offer)
        is_waiting = place.version == hello["version"] < self._version
        place.version, place.waited = hello["version"], place.waited + 1 if is_waiting else 0
        if place.offer and (place.machine not in self._chosen or self._has_waited(place)):
            self._chosen[place.machine] = place

    def forget(self, identity: bytes) -> None:
        place = self._places.pop(identity, None)
        if place is not None and self._chosen.get(place.machine) is place:
            del self._chosen[place.machine]

    def source(self, identity: bytes) -> tuple[str, bool]:
        """The address of this peer's relay, if any, and whether the learner must serve it."""
        place = self._places.get(identity)
        if place is None or (relay := self._chosen.get(place.machine)) is None:
            return "", True
        return relay.offer, relay is place or self._has_waited(place)

    def _has_waited(self, place: _Place) -> bool:
        return place.waited > PATIENCE + self._size // BYTES_PER_HELLO
