"""What a task's setup does, worked out from its instructions. Pure."""

import posixpath
import stat
from collections.abc import Mapping
from typing import NamedTuple

from kidglove.text import excerpt
from kidglove.training.dockerfile import WITHOUT_EFFECT, Instruction, matches
from kidglove.training.task_files import Files

Variables = tuple[tuple[str, str], ...]


class Recipe(NamedTuple):
    image: str
    instructions: tuple[Instruction, ...] = ()
    context: Files = ()
    arguments: Variables = ()  # those of ARG before FROM
    seconds: float = 600.0


class Setting(NamedTuple):
    """Where, as whom and with what a command runs."""

    workdir: str = "/"
    user: str = "root"
    variables: Variables = ()


class Run(NamedTuple):
    source: Instruction
    argv: list[str]
    setting: Setting


class Copy(NamedTuple):
    source: Instruction
    files: Files
    destination: str
    may_be_a_name: bool = False  # for the one file, unless there is such a folder
    owner: str = ""


def from_dockerfile(instructions: tuple[Instruction, ...], context: Files, seconds: float) -> Recipe:
    instructions = tuple(each for each in instructions if each.name not in WITHOUT_EFFECT)
    arguments: dict[str, str] = {}
    position = [each.name for each in instructions].index("FROM")
    for each in instructions[:position]:
        arguments |= _arguments(each, arguments, {})
    image = "".join(instructions[position].words(arguments)[:1])
    if not image:
        raise instructions[position].fault("FROM names no image: give its variable a value, with ARG before FROM")
    recipe = Recipe(image, instructions[position + 1 :], context, tuple(arguments.items()), seconds)
    plan(recipe, Setting())  # so that a fault shows when the task is loaded
    return recipe


def plan(recipe: Recipe, of_image: Setting) -> tuple[list[Run | Copy], Setting]:
    """The actions, and the setting that they leave."""
    workdir, user = of_image.workdir, of_image.user
    variables = dict(of_image.variables)
    arguments: dict[str, str] = {}
    actions: list[Run | Copy] = []
    for each in recipe.instructions:
        known = arguments | variables
        if each.name == "ARG":
            arguments |= _arguments(each, known, dict(recipe.arguments))
        elif each.name == "ENV":
            variables |= _assignments(each, known)
        elif each.name == "USER":
            user = "".join(each.words(known, split=False))
        elif each.name == "WORKDIR":
            workdir = posixpath.normpath(posixpath.join(workdir, "".join(each.words(known, split=False))))
            actions.append(Copy(each, (), workdir))
        elif each.name == "RUN":
            argv = each.as_list() or ["/bin/sh", "-c", each.text]
            actions.append(Run(each, argv, Setting(workdir, user, tuple(known.items()))))
        else:
            actions.append(_copy(each, recipe.context, workdir, known))
    return actions, Setting(workdir, user, tuple(variables.items()))


def _arguments(instruction: Instruction, known: Mapping[str, str], outer: Mapping[str, str]) -> dict[str, str]:
    declared = (word.partition("=") for word in instruction.words(known))
    return {name: value if sign else outer[name] for name, sign, value in declared if sign or name in outer}


def _assignments(instruction: Instruction, known: Mapping[str, str]) -> dict[str, str]:
    first, *rest = instruction.text.split(None, 1)
    if "=" not in first and rest:
        return {first: "".join(instruction._replace(text=rest[0]).words(known, split=False))}
    assigned = [word.partition("=") for word in instruction.words(known)]
    if not all(name and sign for name, sign, _ in assigned):
        raise instruction.fault("ENV takes NAME=VALUE, with quotes around a value that has spaces")
    return {name: value for name, _, value in assigned}


def _copy(instruction: Instruction, context: Files, workdir: str, known: Mapping[str, str]) -> Copy:
    def expanded(text: str) -> str:
        return "".join(instruction._replace(text=text).words(known, split=False))

    words = [*map(expanded, listed)] if (listed := instruction.as_list()) else instruction.words(known)
    if len(words) < 2:
        raise instruction.fault("COPY needs a source and a destination")
    *sources, destination = words
    chosen = []
    has_folder = False
    for source in sources:
        pattern = posixpath.normpath(f"/{source}").lstrip("/")  # As in Docker, ".." stops at the context.
        found = [file for file in context if matches(pattern, file.path)]
        if pattern and not found:
            raise instruction.fault(f"COPY finds no {excerpt(source)} beside the Dockerfile")
        folders = [f"{file.path}/" for file in found if stat.S_ISDIR(file.mode)] if pattern else [""]
        has_folder |= bool(folders)
        for folder in folders:
            chosen += [file._replace(path=file.path[len(folder) :]) for file in context if file.path.startswith(folder)]
        chosen += [file._replace(path=posixpath.basename(file.path)) for file in found if not stat.S_ISDIR(file.mode)]
    flags = {name: expanded(value) for name, value in instruction.flags}
    if mode := flags.get("--chmod"):
        if len(mode) > 4 or mode.strip("01234567"):
            raise instruction.fault("COPY --chmod takes an octal mode, such as 755")
        chosen = [file._replace(mode=stat.S_IFMT(file.mode) | int(mode, 8)) for file in chosen]
    may_be_a_name = len(chosen) == 1 and not has_folder and not destination.endswith("/")
    place = posixpath.normpath(posixpath.join(workdir, destination))
    return Copy(instruction, tuple(chosen), place, may_be_a_name, flags.get("--chown", ""))
