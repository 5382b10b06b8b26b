"""Putting a call's questions to the person at the client. Anything but a clear yes is a no.

Up to revision 2025-11-25 a question is a request of ours, sent while the call is open. Since 2026-07-28 it is the
call's result, and the client repeats the call with the answer. Meanwhile the call is parked: it never runs twice.
"""

import asyncio
import secrets
import time
from dataclasses import dataclass
from typing import Any

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from kidglove.approval.questions import NO, Answer, Question
from kidglove.integrations.mcp.calls import UNANSWERED, Asking, Call, Calls
from kidglove.integrations.mcp.text_files import Unfit

# A client that gives up on a parked call does not say so.
TIMEOUT = 900.0
TIMEOUT_WHILE_OTHERS_WAIT = 60.0

_KEY = "approval"
_LONGEST_MESSAGE = 2000
_MEANINGS = {"once": "this time", "sandbox": "until the sandbox closes", "always": "from now on", "no": "refuse"}
_CANNOT_ASK = "The user could not be asked, because this MCP client does not support elicitation."

Reply = types.CallToolResult | types.InputRequiredResult


@dataclass
class _Parked:
    call: Call
    asking: Asking
    request: tuple[str, object]
    since: float


class Elicitation:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._parked: dict[str, _Parked] = {}

    def resume(self, params: types.CallToolRequestParams) -> Call:
        """Each answer counts once, and only for the call that was asked about."""
        parked = self._parked.get(params.request_state or "")
        if parked is None or parked.request != _request(params):
            raise Unfit("this answer is not to an open question, which may have expired: make the call again")
        del self._parked[params.request_state or ""]
        parked.asking.settle(_answer(parked.asking.question, (params.input_responses or {}).get(_KEY)))
        return parked.call

    async def follow(self, call: Call, ctx: ServerRequestContext[Any], params: types.CallToolRequestParams) -> Reply:
        try:
            while asking := await call.next_question():
                if not _can_elicit(ctx):
                    asking.settle(_CANNOT_ASK)
                elif ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:
                    return self._park(_Parked(call, asking, _request(params), time.monotonic()))
                else:
                    await _ask_now(call, asking, ctx)
        except BaseException:
            call.cancel()
            raise
        return call.outcome.result()

    def _park(self, parked: _Parked) -> types.InputRequiredResult:
        state = secrets.token_hex(16)
        self._parked[state] = parked
        self._watch(state)
        form = types.ElicitRequestFormParams(message=parked.asking.text, requested_schema=_form(parked.asking.question))
        return types.InputRequiredResult(input_requests={_KEY: types.ElicitRequest(params=form)}, request_state=state)

    def _watch(self, state: str) -> None:
        if parked := self._parked.get(state):
            timeout = TIMEOUT_WHILE_OTHERS_WAIT if len(self._calls) > 1 else TIMEOUT
            if time.monotonic() - parked.since < timeout:
                asyncio.get_running_loop().call_later(1, self._watch, state)
            else:
                self._parked.pop(state).call.cancel()


async def _ask_now(call: Call, asking: Asking, ctx: ServerRequestContext[Any]) -> None:
    async def ask() -> None:
        try:
            reply = await ctx.session.elicit_form(asking.text, _form(asking.question), ctx.request_id)
        except (MCPError, ValueError):
            reply = None
        asking.settle(_answer(asking.question, reply))

    task = asyncio.create_task(ask())
    try:
        # A command can give up on a held connection.
        either: list[asyncio.Future[Any]] = [task, call.outcome]
        await asyncio.wait(either, timeout=TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
        asking.settle(UNANSWERED)


def _request(params: types.CallToolRequestParams) -> tuple[str, object]:
    return params.name, params.arguments or {}


def _can_elicit(ctx: ServerRequestContext[Any]) -> bool:
    capabilities = ctx.session.client_capabilities
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)  # Naming no mode means forms.


def _form(question: Question) -> dict[str, Any]:
    """The choice has no default, so a client that accepts forms unread has not said yes."""
    meanings = "; ".join(f"{choice}: {_MEANINGS[choice]}" for choice in question.choices)
    choice = {"type": "string", "title": "Allow it?", "description": meanings, "enum": list(question.choices)}
    message = {"type": "string", "title": "With no: what to tell the model"}
    return {"type": "object", "properties": {"choice": choice, "message": message}, "required": ["choice"]}


def _answer(question: Question, reply: object) -> Answer | str:
    if not isinstance(reply, types.ElicitResult) or reply.action == "cancel":
        return UNANSWERED
    content = (reply.content or {}) if reply.action == "accept" else {}
    choice, message = content.get("choice"), content.get("message")
    if choice != NO and choice in question.choices:
        return Answer(str(choice))
    return Answer(NO, message[:_LONGEST_MESSAGE] if isinstance(message, str) else "")
