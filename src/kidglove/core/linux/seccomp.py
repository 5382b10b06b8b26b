"""Compiling system call rules to a seccomp program."""

from __future__ import annotations

import errno

from kidglove.core.linux import numbers
from kidglove.record import Record

_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_GREATER = 0x25
_AND = 0x54
_RETURN = 0x06

_KILL_PROCESS = 0x80000000
_FAIL = 0x00050000
_NOTIFY = 0x7FC00000
_ALLOW = 0x7FFF0000

# Offsets in struct seccomp_data.
_NUMBER = 0
_ARCH = 4
_ARGUMENTS = 16


class Test(Record):
    """Whether `argument & mask` is among `values`, or with `negate`, is not.

    Only the low 32 bits count, since the kernel ignores the rest of an `int` and a caller may set them to
    slip past a filter. `high` looks at the other half instead.
    """

    argument: int
    values: tuple[int, ...]
    mask: int = 0xFFFFFFFF
    negate: bool = False
    high: bool = False


class Rule(Record):
    """The calls fail with `error` where every test holds. With 0 they report success and do nothing.

    With `notify` they wait for the filter's listener instead.
    """

    calls: tuple[str, ...]
    error: int = errno.EPERM
    tests: tuple[Test, ...] = ()
    notify: bool = False


def any_bit(argument: int, bits: int) -> Test:
    return Test(argument, (0,), mask=bits, negate=True)


def heard(calls: str, *tests: Test) -> Rule:
    return Rule(tuple(calls.split()), tests=tests, notify=True)


def unless_null(calls: str, argument: int) -> tuple[Rule, Rule]:
    return heard(calls, any_bit(argument, 0xFFFFFFFF)), heard(calls, Test(argument, (0,), negate=True, high=True))


def compile_rules(rules: tuple[Rule, ...], machine: str = numbers.MACHINE) -> bytes:
    program = [
        # Another ABI (i386, 32-bit Arm) numbers its calls differently, so no rule would hold.
        _instruction(_LOAD, _ARCH),
        _instruction(_IF_EQUAL, numbers.AUDIT_ARCH[machine], yes=1),
        _instruction(_RETURN, _KILL_PROCESS),
        # Calls newer than these rules look absent. So do x32's, which set bit 30.
        _instruction(_LOAD, _NUMBER),
        _instruction(_IF_GREATER, numbers.LAST_REVIEWED, no=1),
        _instruction(_RETURN, _FAIL | errno.ENOSYS),
    ]
    known = numbers.table(machine)
    for rule in rules:
        calls = [known[name] for name in rule.calls if name in known]
        if calls:
            body = _compile_tests(rule)
            program += _jump_on(calls, skip=len(body), negate=False) + body
    return b"".join([*program, _instruction(_RETURN, _ALLOW)])


def ahead_of(program: bytes, rules: tuple[Rule, ...]) -> bytes:
    """One program in which these rules come first. All jumps are relative, so only the final verdict has to go."""
    return compile_rules(rules)[: -len(_instruction(_RETURN, _ALLOW))] + program


def _compile_tests(rule: Rule) -> list[bytes]:
    body = [_instruction(_RETURN, _NOTIFY if rule.notify else _FAIL | rule.error)]
    for test in reversed(rule.tests):
        load = [
            _instruction(_LOAD, _ARGUMENTS + 8 * test.argument + 4 * test.high),
            _instruction(_AND, test.mask),
        ]
        body = load + _jump_on(list(test.values), skip=len(body), negate=test.negate) + body
    # A failed test lands here, and the next rule expects the call's number.
    return [*body, _instruction(_LOAD, _NUMBER)] if rule.tests else body


def _jump_on(values: list[int], *, skip: int, negate: bool) -> list[bytes]:
    """Go on if the loaded word is among the values (with `negate`: is not), else skip instructions."""
    jumps = []
    for index, value in enumerate(values):
        rest = len(values) - 1 - index
        if negate:
            jumps.append(_instruction(_IF_EQUAL, value, yes=rest + skip))
        else:
            jumps.append(_instruction(_IF_EQUAL, value, yes=rest, no=0 if rest else skip))
    return jumps


def _instruction(code: int, value: int, *, yes: int = 0, no: int = 0) -> bytes:
    return bytes((code, 0, yes, no)) + value.to_bytes(4, "little")
