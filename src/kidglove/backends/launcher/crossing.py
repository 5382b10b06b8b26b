"""The bridge's side of the guest's network: connections and lookups, which go no further than the keeper's loopback."""

from __future__ import annotations

from kidglove.backends.launcher.sockets import Sockets
from kidglove.core.plan import LISTENER, OUTGOING
from kidglove.core.posix import socket
from kidglove.guest import mux, relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.core.plan import Port, Wiring

_MOST_LOOKUPS = 256


class Mirror(Sockets):
    """Each socket that the proxy holds here gets a counterpart in the guest's network."""

    def __init__(self, channel: int, wiring: Wiring) -> None:
        super().__init__(channel, wiring)
        self._watched: list[int] = []

    def join(self, carrier: mux.Mux, connections: relay.Relay) -> None:
        self._mux, self._relay = carrier, connections
        self._watch()

    def asked_for(self, port: Port) -> None:
        if port.kind == LISTENER:
            self._mux.send(mux.LISTEN, 0, relay.target(port.address, port.number))
        elif port.kind == OUTGOING:
            self._relay.listen(relay.target(port.address, port.number))

    def _watch(self) -> None:
        self._watched = self.descriptors()
        for descriptor in self._watched:
            self._mux.watched[descriptor] = lambda ready=descriptor: self._serve(ready)  # type: ignore[misc]

    def _serve(self, ready: int) -> None:
        for descriptor in self._watched:
            del self._mux.watched[descriptor]
        self.attend({ready})
        self._watch()


class Lookups:
    """Passes the guest's DNS questions to the proxy's resolver, from one socket for each port that asks."""

    def __init__(self, carrier: mux.Mux) -> None:
        self._mux = carrier
        self._askers: dict[int, socket.socket] = {}

    def ask(self, port: int, question: bytes) -> None:
        try:
            asker = self._askers.get(port) or self._add_asker(port)
            asker.sendto(question, (relay.RESOLVER[0].encode(), relay.RESOLVER[1]))
        except OSError:
            pass  # as any datagram may be lost

    def _add_asker(self, port: int) -> socket.socket:
        if len(self._askers) >= _MOST_LOOKUPS:
            oldest = self._askers.pop(next(iter(self._askers)))
            del self._mux.watched[oldest.fileno()]
            oldest.close()
        asker = self._askers[port] = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        asker.setblocking(False)
        self._mux.watched[asker.fileno()] = lambda: self._answer(port, asker)
        return asker

    def _answer(self, port: int, asker: socket.socket) -> None:
        try:
            answer = asker.recv(relay.LARGEST_DATAGRAM)
        except OSError:
            return
        if not self._mux.is_congested:
            self._mux.send(mux.DATAGRAM, port, answer)
