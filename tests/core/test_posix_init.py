"""Init as it is built without Linux, where it follows commands by their process groups."""

import uuid

from macos import on_a_mac
from support import eventually, processes_with


def test_a_timeout_ends_the_children_of_a_command_that_made_its_own_group(tmp_path):
    nap = f"30.{uuid.uuid4().int % 10**12}"
    code = f"""
from kidglove import Policy, Sandbox
with Sandbox(".", Policy(backend="process")) as box:
    result = box.run(["timeout", "60", "sh", "-c", "echo up; sleep {nap}"], timeout=1)
    print(result.limit, result.stdout, end="")
"""
    (workspace := tmp_path / "workspace").mkdir()
    assert on_a_mac("-c", code, cwd=workspace).stdout == "timeout up\n"
    eventually(lambda: not processes_with(f"sleep\0{nap}"))
