"""The compiled filter, run by a small interpreter, against what its rules say."""

import errno
import json
import struct
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import missing

from kidglove.backends import syscall_rules
from kidglove.core.linux import numbers, seccomp

ALLOW, KILL, FAIL = 0x7FFF0000, 0x80000000, 0x50000
MACHINES = list(numbers.AUDIT_ARCH)


def verdict(program, arch, number, arguments=(0,) * 6):
    data = struct.pack("<IIQ6Q", number, arch, 0, *arguments)
    instructions = list(struct.iter_unpack("<HBBI", program))
    at = loaded = 0
    while True:
        code, yes, no, value = instructions[at]
        at += 1
        if code == 0x06:
            return value
        if code == 0x20:
            (loaded,) = struct.unpack_from("<I", data, value)
        elif code == 0x54:
            loaded &= value
        else:
            at += yes if {0x15: loaded == value, 0x25: loaded > value}[code] else no


def meaning(rules, name, arguments):
    def holds(test):
        word = arguments[test.argument] >> 32 * test.high & 0xFFFFFFFF
        return (word & test.mask in test.values) != test.negate

    return next((FAIL | rule.error for rule in rules if name in rule.calls and all(map(holds, rule.tests))), ALLOW)


WORDS = st.sampled_from([0, 1, 2, 5, 10, 16, 40, 0o100, 0o1000, 0o1001, 0o4755, 0x5412, 0x10000000, 2**32 - 1])
ARGUMENTS = st.tuples(*[st.builds(lambda high, low: high << 32 | low, st.sampled_from([0, 1]), WORDS)] * 6)


@pytest.mark.parametrize("machine", MACHINES)
@given(groups=st.lists(st.sampled_from(list(syscall_rules.GROUPS)), unique=True), arguments=ARGUMENTS)
def test_the_program_decides_as_the_rules_say(machine, groups, arguments):
    rules = syscall_rules.rules(*groups)
    program = seccomp.compile_rules(rules, machine)
    for name, number in numbers.table(machine).items():
        assert verdict(program, numbers.AUDIT_ARCH[machine], number, arguments) == meaning(rules, name, arguments)


def test_other_abis_and_unknown_calls_are_refused():
    program = seccomp.compile_rules(syscall_rules.rules(), "x86_64")
    x86_64, i386 = numbers.AUDIT_ARCH["x86_64"], 0x40000003
    assert verdict(program, x86_64, 0) == ALLOW
    assert verdict(program, i386, 0) == KILL
    assert verdict(program, x86_64, 0x40000000) == FAIL | errno.ENOSYS
    assert verdict(program, x86_64, numbers.LAST_REVIEWED + 1) == FAIL | errno.ENOSYS


def test_every_rule_names_a_real_call():
    named = {call for rule in syscall_rules.rules(*syscall_rules.GROUPS) for call in rule.calls}
    assert named <= set(numbers.table("x86_64"))


@pytest.mark.parametrize("machine", MACHINES)
def test_the_numbers_agree_with_libseccomp(machine):
    script = f"""
import json, seccomp, sys
print(json.dumps({{n: seccomp.resolve_syscall(seccomp.Arch.{machine.upper()}, n) for n in sys.argv[1:]}}))"""
    names = list(numbers.table("x86_64"))
    done = subprocess.run(["/usr/bin/python3", "-c", script, *names], capture_output=True, text=True)
    if done.returncode:
        missing("python3-seccomp")
    theirs = json.loads(done.stdout)  # -1 for a call too new for it, lower for one that the machine lacks
    ours = {name: number for name, number in numbers.table(machine).items() if theirs[name] != -1}
    assert ours == {name: number for name, number in theirs.items() if number >= 0}
    assert len(ours) > 60
