"""One connection's way past the checkpoint. It remembers what it was judged on, to be judged again if rules change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from kidglove.network.dial import is_own
from kidglove.network.refusal import Refusal
from kidglove.policy.network import WEB_PORTS, Rule

if TYPE_CHECKING:
    from kidglove.network.destination import Destination
    from kidglove.network.policy_check import Checkpoint
    from kidglove.network.streams import Stream
    from kidglove.network.traffic_rules import Admission, Rules


class Passage:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._approved: tuple[Rule, ...] = ()  # for this connection alone
        self._conditions: dict[str, Callable[[], object]] = {}

    async def admit(self, destination: Destination) -> Admission:
        host, port = destination.host, destination.port
        try:
            admission = self._rules().admit(host, port)
        except Refusal as refusal:
            if refusal.grant is None:
                raise
            admission = await self._hold(host, port, refusal.grant)

        def is_unchanged() -> None:
            if self._rules().admit(host, port).inspect and not admission.inspect:
                raise Refusal("its requests must now be read", "connect again")

        self._conditions["rule"] = is_unchanged
        return admission

    def check_request(
        self, destination: Destination, method: str, target: str, *, websocket: bool, overrides: Sequence[str]
    ) -> str:
        def check() -> str:
            host, port = destination.host, destination.port
            return self._rules().check_request(host, port, method, target, websocket=websocket, overrides=overrides)

        self._conditions["rule"] = check
        return check()

    def check_addresses(self, destination: Destination, addresses: list[str]) -> None:
        """One forbidden address refuses the name: which of them a later lookup would give is not up to us."""

        def check() -> None:
            for address in addresses:
                self._rules().check_address(destination.host, destination.port, address, is_own=is_own(address))

        self._conditions["addresses"] = check
        check()

    async def connect(self, destination: Destination, *, plain_http: bool = False) -> Stream:
        return await self.checkpoint.dialer.connect(destination, self.check_addresses, plain_http=plain_http)

    def is_still_allowed(self) -> bool:
        try:
            for check in self._conditions.values():
                check()
        except Refusal:
            return False
        return True

    async def _hold(self, host: str, port: int, entry: str) -> Admission:
        holding = self.checkpoint.holding
        is_approved = (port in WEB_PORTS and holding.follows_lookup(host)) or await holding.ask(entry)
        try:
            return self._rules().admit(host, port)  # A lasting grant comes first, so that revoking it ends this too.
        except Refusal:
            if not is_approved:
                raise
        self._approved += (Rule(host, (port,)),)
        return self._rules().admit(host, port)

    def _rules(self) -> Rules:
        return self.checkpoint.rules.including(self._approved) if self._approved else self.checkpoint.rules
