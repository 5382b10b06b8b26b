"""What `diff`, `apply` and `discard` do with the files that sandboxes wrote to protected paths."""

import os

from kidglove.cli.output import say
from kidglove.errors import KidgloveError
from kidglove.host import gitconfig
from kidglove.policy.paths import is_within
from kidglove.storage.changes import patches
from kidglove.storage.undo import actions
from kidglove.text import printable, shell_word
from kidglove.workspace import marks
from kidglove.workspace.withheld import Content, Held, Store


class Withheld:
    """`words` are paths, relative to the workspace. With none, it is all that is withheld there."""

    def __init__(self, workspace: str, words: list[str] | None = None) -> None:
        self._workspace, self._store = workspace, Store()
        paths = [os.path.normpath(os.path.join(workspace, word)) for word in words or ()]
        self.files = self._store.of_workspace(workspace, paths)
        # These are left for a pending change.
        self.other_words = [
            word for word, top in zip(words or (), paths, strict=True) if not any(is_within(p, top) for p in self.files)
        ]

    def name_of(self, path: str) -> str:
        return os.path.relpath(path, self._workspace)

    def sections(self, *, binary: bool) -> list[patches.Section]:
        return [self._section(path, held, binary) for path, held in self.files.items()]

    def _section(self, path: str, held: Held, binary: bool) -> patches.Section:
        try:
            old, new = map(_blob, self._store.compare(path, held))
        except OSError as error:
            return self.name_of(path), b"", f"withheld, and cannot be shown: {error.strerror}"
        self._point_out_programs(held)
        part, counts = patches.between(self.name_of(path), old, new, binary=binary)
        words = ["withheld", "deleted" * (new is None), "new" * (old is None), "link" * bool(new and new.is_link)]
        words += ["executable" * bool(new and new.is_program and not (old and old.is_program)), *counts]
        return self.name_of(path), part, ", ".join(filter(None, words))

    @staticmethod
    def _point_out_programs(held: Held) -> None:
        for key, values in (held.settings or {}).items():
            if values and (key == "core.hookspath" or gitconfig.is_include(key)):
                say(
                    printable(
                        f"{key} makes git run what is in {values[-1]}, which a sandbox may have written: read that too"
                    )
                )

    def accept(self) -> None:
        step = actions.OwnStep(self._workspace, "kidglove apply")
        try:
            for path, held in self.files.items():
                try:
                    with step.changing(path):
                        self._store.accept(path, held)
                except OSError as error:
                    raise KidgloveError(f"{printable(path)} could not be written: {error.strerror}") from None
                say(f"applied {printable(self.name_of(path))}")
                self._point_out_programs(held)
        finally:
            step.close()
            self._release_marks()

    def discard(self) -> None:
        for path, held in self.files.items():
            self._store.discard(path, held)
            say(f"discarded what was withheld at {printable(self.name_of(path))}")
        self._release_marks()

    def refuse_to_accept_all(self) -> KidgloveError:
        first = shell_word(self.name_of(next(iter(self.files))))
        return KidgloveError(
            "what is withheld can make programs on the host run code, so name it: read `kidglove diff`, then run"
            f" `kidglove apply {first}`, or `kidglove apply .` for all of it"
        )

    def _release_marks(self) -> None:
        marks.release(self._store.records, lambda path: self._store.get(path) is not None, lambda _: True)


def _blob(content: Content | None) -> patches.Blob | None:
    return patches.Blob(content.mode.encode(), content.data) if content else None
