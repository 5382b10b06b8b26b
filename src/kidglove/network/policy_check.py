"""One sandbox's rules with their memory: what has been uploaded, what was refused, and the record of both."""

from __future__ import annotations

import asyncio
import time
import traceback
from collections import Counter
from typing import TYPE_CHECKING

from kidglove.network.dial import Dialer
from kidglove.network.refusal import Refusal
from kidglove.network.traffic_rules import Rules
from kidglove.policy.network import may_inspect
from kidglove.policy.units import format_size

if TYPE_CHECKING:
    from kidglove.network.authority import Authority
    from kidglove.network.destination import Destination, Unreachable
    from kidglove.network.holding import Holding
    from kidglove.network.injection import Secret
    from kidglove.network.proxy_settings import Settings
    from kidglove.network.traffic_rules import Admission
    from kidglove.policy.network import Rule

_REMEMBERED_REFUSALS = 50
# A flood must not push the earlier records out of the log at once. What is left out is counted.
_RECORDS_A_SECOND = 200
_BURST = 5000
_LONGEST_FIELD = 1024


class Checkpoint:
    def __init__(self, settings: Settings, holding: Holding) -> None:
        self.holding = holding
        self.turn = asyncio.Lock()  # for costly work, of which one sandbox's many connections must not do much at once
        self.rules = Rules(settings.network, settings.credentials)
        self.rules.setup, self.rules.granted = settings.setup, settings.granted
        self.rules.narrowing = settings.narrowing or self.rules.narrowing
        self.dialer = Dialer(settings, self.rules)
        self.base_urls = {name: url for credential in settings.credentials for name, url in credential.base_urls}
        self.authority: Authority | None = None
        if may_inspect(settings.network, settings.credentials):
            from kidglove.network import authority

            self.authority = authority.Authority()
        self._log = settings.log
        self._secrets = {secret.name: secret for secret in settings.secrets}
        self._uploaded: Counter[Rule] = Counter()
        self._refusals: dict[tuple[str, str, str], float] = {}
        self._reported_until = 0.0
        self._allowance, self._allowance_at, self._left_out = float(_BURST), time.monotonic(), 0

    def secrets_for(self, destination: Destination) -> list[Secret]:
        return [self._secrets[each.name] for each in self.rules.credentials_for(destination.host, destination.port)]

    def charge(self, admission: Admission, size: int) -> None:
        """Call before sending that many bytes."""
        for rule in admission.budgets:
            if rule.upload is not None and self._uploaded[rule] + size > rule.upload:
                reason = f"the upload budget of {format_size(rule.upload)} for {rule.host} is used up"
                raise Refusal(reason, "raise `upload` in that rule of network.allow")
        for rule in admission.budgets:
            self._uploaded[rule] += size

    def failed(self, target: object, problem: Refusal | Unreachable) -> None:
        if isinstance(problem, Refusal):
            self.refused(target, problem)
        else:
            self.record("unreachable", target=str(target), reason=str(problem))

    def refused(self, target: object, refusal: Refusal) -> None:
        key = str(target), refusal.reason, refusal.fix
        self._refusals.pop(key, None)
        self._refusals[key] = time.monotonic()
        if len(self._refusals) > _REMEMBERED_REFUSALS:
            del self._refusals[next(iter(self._refusals))]
        self.record("denial", kind="network", target=key[0], reason=key[1], fix=key[2], grant=refusal.grant)

    def faulted(self, error: BaseException) -> None:
        """A bug of ours. Its message is left out, since it could quote a header."""
        frames = [(frame.f_globals.get("__name__", ""), line) for frame, line in traceback.walk_tb(error.__traceback__)]
        ours = [frame for frame in frames if frame[0].startswith("kidglove.")] or frames
        self.record("error", type=type(error).__name__, place="{}:{}".format(*ours[-1]) if ours else "unknown")

    def refusals(self, since: float) -> list[tuple[str, str, str]]:
        since, self._reported_until = min(since, self._reported_until), time.monotonic()
        found = [key for key, when in self._refusals.items() if when >= since]
        # Some clients look a name up besides asking the proxy for it. The connection's refusal says more.
        dialled = {target.rpartition(":")[0] for target, _, _ in found}
        return [key for key in found if key[0] not in dialled]

    def record(self, event: str, **fields: object) -> None:
        now = time.monotonic()
        self._allowance = min(_BURST, self._allowance + (now - self._allowance_at) * _RECORDS_A_SECOND)
        self._allowance_at = now
        if self._allowance < 1:
            self._left_out += 1
            return
        self._allowance -= 1
        self.note_left_out()
        short = {name: value[:_LONGEST_FIELD] if isinstance(value, str) else value for name, value in fields.items()}
        self._log.write(event, **short, **({"setup": True} if self.rules.setup else {}))

    def note_left_out(self) -> None:
        if self._left_out:
            self._log.write("flood", left_out=self._left_out)
            self._left_out = 0
