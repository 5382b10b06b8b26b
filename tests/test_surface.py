"""What is released is kept. `surface.txt` lists it: add to that, with KIDGLOVE_REWRITE_DOCS=1, but never take away."""

import argparse
import ast
import inspect
import os
from pathlib import Path

import kidglove
from kidglove.cli.arguments import COMMANDS, parser_of
from kidglove.policy.keys import SCHEMA
from kidglove.record import Record

ONLY_RETURNED = ("AsyncProcess", "Process", "Snapshot")  # Their constructors are not public.
PACKAGE = Path(kidglove.__file__).parent
LISTING = Path(__file__).with_name("surface.txt")


def arguments(function):
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else "")
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls")
    ]
    return str(inspect.Signature(bare)).replace("''", "")


def python_names():
    for name in kidglove.__all__:
        kind = getattr(kidglove, name)
        if issubclass(kind, Exception):
            yield f"{name}({', '.join(base.__name__ for base in kind.__bases__)})"
            continue
        yield name if kind.__init__ is Record.__init__ or name in ONLY_RETURNED else name + arguments(kind.__init__)
        for member in sorted({*dir(kind), *inspect.get_annotations(kind)}):
            if not member.startswith("_"):
                value = getattr(kind, member, None)
                yield f"{name}.{member}{arguments(value) if inspect.isroutine(value) else ''}"


def command_lines(parser):
    flags = [flag for each in parser._actions if each.help != argparse.SUPPRESS for flag in each.option_strings]
    yield " ".join([parser.prog.partition(" [")[0], *sorted(set(flags) - {"-h", "--help"})])
    for each in parser._actions:
        for action in each.choices.values() if isinstance(each, argparse._SubParsersAction) else ():
            yield from command_lines(action)


def test_the_public_surface_is_what_is_listed():
    lines = [
        *python_names(),
        *(line for command in COMMANDS for line in command_lines(parser_of(command)[0])),
        *(f"[{table}] {' '.join(keys)}" for table, keys in SCHEMA.items()),
    ]
    if os.environ.get("KIDGLOVE_REWRITE_DOCS"):
        LISTING.write_text("\n".join(lines) + "\n")
    assert lines == LISTING.read_text().splitlines()


def private_attributes(tree):
    """Those that its classes define."""
    for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in ast.walk(kind):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                yield node.name
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield node.attr


def private_uses(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            yield str(getattr(node.args[1], "value", ""))


def trespasses(source, private):
    """A name that the same file defines on a class of its own is taken to be that one."""
    tree = ast.parse(source)
    found = (set(private_uses(tree)) & private) - set(private_attributes(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("kidglove.sandbox"):
            found |= {each.name for each in node.names if each.name.startswith("_")}
    return found


def test_nothing_above_the_sandbox_package_reaches_into_it():
    names = {
        name for path in PACKAGE.glob("sandbox/**/*.py") for name in private_attributes(ast.parse(path.read_text()))
    }
    private = {name for name in names if name.startswith("_") and not name.startswith("__")}
    private -= set(private_attributes(ast.parse(inspect.getsource(kidglove.Snapshot))))  # which are storage's
    assert trespasses("box._handle", private) == {"_handle"}
    for part in ("pool.py", "cli/**/*.py", "service/**/*.py", "integrations/**/*.py", "training/**/*.py"):
        found = {path: trespasses(path.read_text(), private) for path in PACKAGE.glob(part)}
        assert found and {path: names for path, names in found.items() if names} == {}
