"""One address on a broker, and the links that end there."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import DecodeError
from nacl.exceptions import CryptoError
from nacl.public import Box, PrivateKey, PublicKey
from nacl.signing import SigningKey, VerifyKey

from hailwire.bus.brokers.broker import Broker
from hailwire.bus.brokers.names import ADDRESS
from hailwire.bus.link import Link
from hailwire.rpc.chores import Chores
from hailwire.rpc.errors import Error, NotDelivered, Unavailable
from hailwire.v1.key_pb2 import SignedPass
from hailwire.v1.link_pb2 import Handshake, Packet, Segment

TICK_SECONDS = 1
PROBE_TICKS = 3
SILENCE_TICKS = 60
HANDSHAKE_TICKS = 10
DIAL_PROBE_SECONDS = 0.3
MAX_LINKS = 50_000

Accept = Callable[[Link, bytes], Coroutine[Any, Any, None]]
"""Serves a link from the holder of this public key."""

log = logging.getLogger(__name__)


@dataclass
class _Dialling:
    address: str
    box: Box
    answer: asyncio.Future[Link | Error]
    ephemeral: PrivateKey = field(default_factory=PrivateKey.generate)
    is_probed: bool = False


class Port:
    def __init__(self, broker: Broker, key: SigningKey, address: str, accept: Accept) -> None:
        self.broker = broker
        self.address = address
        self.dropped_count = 0
        self.chores = Chores()
        self._public_key = bytes(key.verify_key)
        self._private_key = key.to_curve25519_private_key()
        self._accept = accept
        self._links: dict[bytes, Link] = {}
        self._unproven: dict[bytes, bytes] = {}
        """Links whose handshake may be a replay, with the public key that it claims."""
        self._dialling: dict[bytes, _Dialling] = {}

    async def open(self, *more_addresses: str) -> None:
        self.broker.on_absent = self._notice_absence
        self.broker.closed.add_done_callback(lambda closed: self._fail_all(closed.result()))
        await self.broker.listen((self.address, *more_addresses), self._receive)
        self.chores.start(self._tick())

    async def close(self) -> None:
        for link in list(self._links.values()):
            await link.hang_up()
        await self.broker.close()
        await self.chores.cancel()

    async def dial(self, address: str, public_key: bytes, signed_pass: SignedPass | None) -> Link:
        link_id, answer = secrets.token_bytes(16), asyncio.get_running_loop().create_future()
        dialling = self._dialling[link_id] = _Dialling(address, self._box(public_key), answer)
        try:
            for seconds in [DIAL_PROBE_SECONDS, *[TICK_SECONDS] * HANDSHAKE_TICKS]:
                await self._shake(address, link_id, dialling.box, dialling.ephemeral, False)
                await asyncio.wait([answer], timeout=seconds)
                if answer.done():
                    break
                dialling.is_probed = True
                await self.broker.probe(address)
        finally:
            del self._dialling[link_id]
        link: Link | Error = answer.result() if answer.done() else NotDelivered("it did not answer")
        if isinstance(link, Error):
            raise link
        await link.send(Segment(signed_pass=signed_pass))
        return link

    def count_dropped(self, what: str) -> None:
        self.dropped_count += 1
        if self.dropped_count.bit_count() == 1:  # Ever more rarely, so a flood cannot fill the log.
            log.warning("dropped %s; that makes %d", what, self.dropped_count)

    def _receive(self, data: bytes) -> None:
        try:
            packet = Packet.FromString(data)
            link_id = packet.link
            if packet.sequence:
                if link := self._links.get(link_id):  # Otherwise it has just closed.
                    link.receive(packet)
                    if self._unproven and (public_key := self._unproven.pop(link_id, None)):
                        self.chores.start(self._accept(link, public_key))
            elif link_id in self._dialling:
                self._complete(packet, self._dialling[link_id])
            elif data and link_id not in self._unproven:  # A dialler repeats itself if we are slow.
                self._answer(packet)
        except (ValueError, CryptoError, DecodeError):
            self.count_dropped("a garbled, forged or repeated packet")

    def _answer(self, packet: Packet) -> None:
        box, ephemeral = self._box(packet.public_key), PrivateKey.generate()
        handshake = _open_handshake(packet, box, is_answer=False)
        if len(self._links) >= MAX_LINKS:
            raise ValueError("too many links")
        self._add_link(handshake, ephemeral, is_dialler=False)
        self._unproven[packet.link] = packet.public_key
        self.chores.start(self._shake(handshake.address, packet.link, box, ephemeral, True))

    def _complete(self, packet: Packet, dialling: _Dialling) -> None:
        handshake = _open_handshake(packet, dialling.box, is_answer=True)
        if not dialling.answer.done():
            dialling.answer.set_result(self._add_link(handshake, dialling.ephemeral, True))

    def _add_link(self, handshake: Handshake, ephemeral: PrivateKey, is_dialler: bool) -> Link:
        link_id = handshake.link
        if link_id in self._links:
            raise ValueError("a repeat")
        shared_key = Box(ephemeral, PublicKey(handshake.ephemeral_key)).shared_key()
        link = Link(self.broker, link_id, handshake.address, shared_key, is_dialler)
        self._links[link_id] = link

        def forget(_: object) -> None:
            del self._links[link_id]
            self._unproven.pop(link_id, None)

        link.closed.add_done_callback(forget)
        return link

    async def _shake(
        self, address: str, link_id: bytes, box: Box, ephemeral: PrivateKey, is_answer: bool
    ) -> None:
        handshake = Handshake(link=link_id, address=self.address, is_answer=is_answer)
        handshake.ephemeral_key = bytes(ephemeral.public_key)
        packet = Packet(link=link_id, sealed=bytes(box.encrypt(handshake.SerializeToString())))
        if not is_answer:
            packet.public_key = self._public_key
        await self.broker.send(address, packet.SerializeToString())

    def _box(self, public_key: bytes) -> Box:
        return Box(self._private_key, VerifyKey(public_key).to_curve25519_public_key())

    async def _tick(self) -> None:
        """Counts ticks, not seconds, so that our own stall is not taken for another's silence."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for link_id, link in list(self._links.items()):
                link.silent_ticks += 1
                is_proven = link_id not in self._unproven
                if link.silent_ticks > (SILENCE_TICKS if is_proven else HANDSHAKE_TICKS):
                    await link.hang_up(Unavailable("it has gone silent"))
                elif is_proven:
                    if link.silent_ticks >= PROBE_TICKS:
                        self.chores.start(self.broker.probe(link.address))
                    if not link.has_sent:
                        await link.send(Segment())
                    link.has_sent = False

    def _notice_absence(self, address: str) -> None:
        """The broker's word can be forged, so it counts only against those who are silent."""
        for dialling in self._dialling.values():
            if dialling.address == address and dialling.is_probed and not dialling.answer.done():
                dialling.answer.set_result(NotDelivered("it is not on the broker"))
        for link in self._links.values():
            if link.address == address and link.silent_ticks >= PROBE_TICKS:
                link.close(Unavailable("it has left the broker"))

    def _fail_all(self, reason: Error) -> None:
        for link in self._links.values():
            link.close(reason)
        for dialling in self._dialling.values():
            if not dialling.answer.done():
                dialling.answer.set_result(NotDelivered(str(reason)))


def _open_handshake(packet: Packet, box: Box, is_answer: bool) -> Handshake:
    handshake = Handshake.FromString(box.decrypt(packet.sealed))
    is_expected = handshake.link == packet.link and handshake.is_answer == is_answer
    if not (is_expected and ADDRESS.fullmatch(handshake.address)):
        raise ValueError("not the handshake that was due")
    return handshake
