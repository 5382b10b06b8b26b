"""What approval knows about git."""

from __future__ import annotations

from kidglove.approval.options import Options
from kidglove.approval.shell.variables import names
from kidglove.approval.shell.words import GAP, Several, Split, could_be_flag

_GLOBAL = Options(
    "pPvhC:c:",
    """paginate no-pager bare no-replace-objects no-lazy-fetch no-optional-locks no-advice literal-pathspecs version
    glob-pathspecs noglob-pathspecs icase-pathspecs exec-path? git-dir: work-tree: namespace: super-prefix: config-env:
    attr-source: shallow-file: help html-path man-path info-path""",
)
_HARMLESS_GLOBAL = names("C P no-pager no-optional-locks literal-pathspecs version")
_READERS = names(
    """status log diff show blame annotate shortlog whatchanged grep ls-files ls-tree cat-file rev-parse rev-list
    merge-base name-rev show-ref for-each-ref count-objects check-ignore check-attr diff-tree diff-files diff-index
    describe cherry version"""
)
# git takes any unambiguous start of a long option.
_ACTING = ("--output", "--ext-diff", "--textconv", "--filters", "--open-files-in-pager", "--show-signature", "--help")
_FILTERS = "list contains? no-contains? merged? no-merged? points-at: sort: format: color? no-color column? no-column"
_LISTERS = {
    "branch": Options("arvli", _FILTERS + " all remotes verbose show-current"),
    "tag": Options("lin?", _FILTERS),
}
_CONFIG = Options(
    "lz", "get get-all get-regexp list local global system show-origin show-scope name-only null bool int"
)


def without_global_options(words: list[str]) -> list[list[str]]:
    """`git push` for `git -C dir push`. An alias or an unknown option on the way could make it anything."""
    parsed = _GLOBAL.read(words)
    settings = [setting.lower().partition("=")[0] for setting in parsed.values("c", "config-env")]
    aliased = any(key.startswith(("alias.", "include", "help.autocorrect")) or GAP in key for key in settings)
    plain = ["git", *parsed.operands]
    return [plain, ["git", Split(GAP)]] if aliased or not parsed.clear else [plain]


def is_read_only(words: list[str]) -> bool:
    parsed = _GLOBAL.read(words)
    if not parsed.clear or not _HARMLESS_GLOBAL.issuperset(name for name, _ in parsed.given):
        return False
    rest = parsed.operands
    if not rest:
        return True
    action = rest[0]
    if action in _LISTERS:
        listing = _LISTERS[action].read(rest, anywhere=True)
        filters = listing.values("l", "list", "contains", "no-contains", "merged", "no-merged")
        return listing.clear and bool(filters or not listing.operands)
    if action == "config":
        config = _CONFIG.read(rest, anywhere=True)
        gets = _CONFIG.read(rest).values("l", "list", "get", "get-all", "get-regexp")
        one_key = len(config.operands) == 1 and "." in config.operands[0] and GAP not in config.operands[0]
        return config.clear and bool(gets or one_key)
    if action == "remote":
        return rest[1:] in ([], ["-v"], ["--verbose"]) or rest[1] == "get-url"
    shows = rest[:2] in (["stash", "list"], ["stash", "show"], ["worktree", "list"], ["reflog", "show"])
    if not (action in _READERS or shows or rest == ["reflog"]):
        return False
    # After `--` come paths, unless it is the value of the option before it.
    ends = [at for at in range(1, len(rest)) if rest[at] == "--" and not could_be_flag(rest[at - 1])]
    return not any(_could_act(action, word) for word in rest[1 : ends[0] if ends else None])


def _could_act(action: str, word: str) -> bool:
    if not could_be_flag(word) or word in ("--", "--text"):
        return False
    name = word.partition("=")[0]
    if GAP in name or isinstance(word, Split) or (isinstance(word, Several) and GAP in word[:2]):
        return True
    if word.startswith("--"):
        return any(option.startswith(name) for option in _ACTING)
    return action == "grep" and "O" in word
