"""The commands that change nothing and run nothing else, given their arguments."""

from __future__ import annotations

import re
from collections.abc import Callable

from kidglove.approval.matching import Options, Parsed
from kidglove.approval.shell import variables
from kidglove.approval.shell.script import GAP, Several, Split, could_be_flag
from kidglove.approval.shell.variables import names

# No option of these writes. What the builtins among them can evaluate is checked in builtins.py.
ALWAYS = names(
    """: [ arch b2sum basename break cat cd cksum cmp column comm continue cut df diff dirname dirs du echo egrep exit
    expand expr factor false fgrep fmt fold free getconf grep groups head hexdump id join jq let locale logname ls
    md5sum nl nproc numfmt od paste popd pr printenv printf ps pushd pwd read readlink realpath return rev seq sha1sum
    sha224sum sha256sum sha384sum sha512sum shift sleep stat strings sum tac tail test tr true tsort tty type uname
    unexpand uptime users wait wc whereis which who whoami zcat"""
)

Check = Callable[[list[str]], bool]

_GIT_GLOBAL = Options(
    "pPvhC:c:",
    """paginate no-pager bare no-replace-objects no-lazy-fetch no-optional-locks no-advice literal-pathspecs version
    glob-pathspecs noglob-pathspecs icase-pathspecs exec-path? git-dir: work-tree: namespace: super-prefix: config-env:
    attr-source: shallow-file: help html-path man-path info-path""",
)
_GIT_HARMLESS_GLOBAL = names("C P no-pager no-optional-locks literal-pathspecs version")
_GIT_READERS = names(
    """status log diff show blame annotate shortlog whatchanged grep ls-files ls-tree cat-file rev-parse rev-list
    merge-base name-rev show-ref for-each-ref count-objects check-ignore check-attr diff-tree diff-files diff-index
    describe cherry version"""
)
# git takes any unambiguous start of a long option.
_GIT_ACTING = (
    "--output",
    "--ext-diff",
    "--textconv",
    "--filters",
    "--open-files-in-pager",
    "--show-signature",
    "--help",
)
_GIT_FILTERS = (
    "list contains? no-contains? merged? no-merged? points-at: sort: format: color? no-color column? no-column"
)
_GIT_LISTERS = {
    "branch": Options("arvli", _GIT_FILTERS + " all remotes verbose show-current"),
    "tag": Options("lin?", _GIT_FILTERS),
}
_GIT_CONFIG = Options(
    "lz", "get get-all get-regexp list local global system show-origin show-scope name-only null bool int"
)

_LONGEST_PROGRAM = 20_000
_BRACKETS = r"\[\^?+\]?+(?>(?:\[:\w+:\]|[^\]\[\n]|\[(?![:.=]))*)\]"
_ADDRESS = rf"(?:[0-9]++(?:~[0-9]++)?|[+~][0-9]++|\$|/(?>(?:\\.|{_BRACKETS}|[^/\\\[\n])*)/[IM]*+)"
_SED_COMMAND = re.compile(
    rf"""[\s;]*+(?:{_ADDRESS}(?:\ *,\ *{_ADDRESS})?)?[ !]*+
    (?: \{{
      | [aic](?:\\\n)?[^\\\n]*+(?=\n|\Z)
      | (?: [}}=dDgGhHnNpPxzF] | [lqQ]\ *[0-9]*+ | [:btT]\ *\w*+(?=[;\n]|\Z)
          | s([/|,#@:!%~_+=])(?>(?:\\.|{_BRACKETS}|(?!\1)[^\\\[\n])*)\1(?>(?:\\.|(?!\1)[^\\\n])*)\1[gpiImM0-9]*+
          | y/(?>(?:\\.|[^/\\\n])*)/(?>(?:\\.|[^/\\\n])*)/
        )\ *+(?=[;\n}}]|\Z)
    )""",
    re.X | re.A,
)
# A slash starts a regular expression for certain only after one of these characters.
_AWK_LITERAL = re.compile(
    r"""(?P<text>"(?>(?:[^"\\\n]|\\.)*)"|"""
    r"""(?:\A|(?<=[~(,!{;&|]))\ *+/(?>(?:\\.|\[[^\]\[/\\\n]++\]|[^/\\\[\n])+)/)|["/\#]"""
)


def _only(short: str, long: str = "", and_if: Callable[[Parsed], object] = lambda _: True) -> Check:
    options = Options(short, long + " help version")

    def check(words: list[str]) -> bool:
        parsed = options.read(words, anywhere=True)
        return parsed.clear and bool(and_if(parsed))

    return check


def _no_output_operand(parsed: Parsed) -> bool:
    return len(parsed.operands) <= 1 and not any(isinstance(word, Several) for word in parsed.operands)


def _sed(parsed: Parsed) -> bool:
    programs = parsed.values("e", "expression") or parsed.operands[:1]
    return all(GAP not in program and sed_only_prints(program) for program in programs)


def _awk(words: list[str]) -> bool:
    parsed = _AWK.read(words)
    if not parsed.clear or any(word.startswith("/inet") for word in parsed.operands):
        return False
    return all(GAP not in program and awk_only_prints(program) for program in parsed.operands[:1])


def _without(letters: str, *long: str) -> Check:
    """For programs with very many options, of which few act."""

    def acts(word: str) -> bool:
        name = word.partition("=")[0]
        if not could_be_flag(word) or word == "--":
            return False
        if GAP in name or isinstance(word, Split):
            return True
        if word.startswith("--"):
            return any(option.startswith(name[2:]) for option in long)
        return GAP in word or any(letter in word for letter in letters)

    return lambda words: not any(map(acts, words[1:]))


def _tar(words: list[str]) -> bool:
    if len(words) > 1 and words[1].isalpha():
        words = [words[0], "-" + words[1], *words[2:]]
    parsed = _TAR.read(words, anywhere=True)
    remote = any(":" in name or GAP in name for name in parsed.values("f", "file"))
    return parsed.clear and bool(parsed.values("t", "list")) and not remote


def _xxd(words: list[str]) -> bool:
    # It reads `-ps` as one option, and takes an option after the input for the name of the output.
    parsed = _XXD.read(words)
    single = all(len(word) <= 2 or not word.startswith("-") or word[2:].isdigit() for word in words)
    return single and parsed.clear and _no_output_operand(parsed)


def _set(words: list[str]) -> bool:
    options = ("errexit", "nounset", "pipefail", "xtrace")
    return all(word in options or (word.startswith(("-", "+")) and not word[1:].strip("euxo")) for word in words[1:])


def _export(words: list[str]) -> bool:
    return all(word == "-p" or variables.is_harmless(word) for word in words[1:])


# What approval knows about git.


def git_without_global_options(words: list[str]) -> list[list[str]]:
    """`git push` for `git -C dir push`. An alias or an unknown option on the way could make it anything."""
    parsed = _GIT_GLOBAL.read(words)
    settings = [setting.lower().partition("=")[0] for setting in parsed.values("c", "config-env")]
    aliased = any(key.startswith(("alias.", "include", "help.autocorrect")) or GAP in key for key in settings)
    plain = ["git", *parsed.operands]
    return [plain, ["git", Split(GAP)]] if aliased or not parsed.clear else [plain]


def _git(words: list[str]) -> bool:
    parsed = _GIT_GLOBAL.read(words)
    if not parsed.clear or not _GIT_HARMLESS_GLOBAL.issuperset(name for name, _ in parsed.given):
        return False
    rest = parsed.operands
    if not rest:
        return True
    action = rest[0]
    if action in _GIT_LISTERS:
        listing = _GIT_LISTERS[action].read(rest, anywhere=True)
        filters = listing.values("l", "list", "contains", "no-contains", "merged", "no-merged")
        return listing.clear and bool(filters or not listing.operands)
    if action == "config":
        config = _GIT_CONFIG.read(rest, anywhere=True)
        gets = _GIT_CONFIG.read(rest).values("l", "list", "get", "get-all", "get-regexp")
        one_key = len(config.operands) == 1 and "." in config.operands[0] and GAP not in config.operands[0]
        return config.clear and bool(gets or one_key)
    if action == "remote":
        return rest[1:] in ([], ["-v"], ["--verbose"]) or rest[1] == "get-url"
    shows = rest[:2] in (["stash", "list"], ["stash", "show"], ["worktree", "list"], ["reflog", "show"])
    if not (action in _GIT_READERS or shows or rest == ["reflog"]):
        return False
    # After `--` come paths, unless it is the value of the option before it.
    ends = [at for at in range(1, len(rest)) if rest[at] == "--" and not could_be_flag(rest[at - 1])]
    return not any(_could_make_git_act(action, word) for word in rest[1 : ends[0] if ends else None])


def _could_make_git_act(action: str, word: str) -> bool:
    if not could_be_flag(word) or word in ("--", "--text"):
        return False
    name = word.partition("=")[0]
    if GAP in name or isinstance(word, Split) or (isinstance(word, Several) and GAP in word[:2]):
        return True
    if word.startswith("--"):
        return any(option.startswith(name) for option in _GIT_ACTING)
    return action == "grep" and "O" in word


# Whether a sed or awk program only prints. Each check accepts what it recognises, and nothing else.


def sed_only_prints(program: str) -> bool:
    program = program.rstrip("; \n")
    at = 0
    while at < len(program) <= _LONGEST_PROGRAM:
        found = _SED_COMMAND.match(program, at)
        if not found:
            return False
        at = found.end()
    return len(program) <= _LONGEST_PROGRAM


def awk_only_prints(program: str) -> bool:
    if len(program) > _LONGEST_PROGRAM or "\\\n" in program or "/inet" in program:
        return False
    # Strings and regular expressions are taken out for as long as it is certain where they are.
    code, at = "", 0
    while (found := _AWK_LITERAL.search(program, at)) and found["text"]:
        code += program[at : found.start()] + '""'
        at = found.end()
    certain = code + program[at : found.start() if found else None]
    unsure = program[found.start() :] if found else ""
    code = certain + unsure
    # gawk reads from a socket if a file has the right name, which getline and ARGV can compute.
    if any(word in code for word in ("system", "@", "getline", "ARGV", "SYMTAB")) or "|" in code.replace("||", ""):
        return False
    if ">" in unsure and "print" in code[: code.rindex(">")]:
        return False
    return not any(">" in statement.partition("print")[2] for statement in certain.replace("}", ";").split(";"))


_AWK = Options("F:v:")
_XXD = Options("abeipruc:g:l:s:")
_TAR = Options("tvzjJf:", "list verbose gzip bzip2 xz file: wildcards exclude:")
_PACKER = _only(
    "cdltvqkfn123456789",
    "stdout decompress list test verbose quiet keep force",
    lambda parsed: parsed.values("c", "l", "t", "stdout", "list", "test") or not parsed.operands,
)
CHECKED: dict[str, Check] = {
    **dict.fromkeys(("awk", "gawk", "mawk"), _awk),
    **dict.fromkeys(("base32", "base64"), _only("diw:", "decode ignore-garbage wrap:")),
    **dict.fromkeys(("gzip", "gunzip", "bzip2", "xz"), _PACKER),
    "date": _only(
        "uRI?d:r:f:",
        "utc universal rfc-email rfc-3339: iso-8601? date: reference: file:",
        lambda parsed: all(word.startswith("+") for word in parsed.operands),
    ),
    "export": _export,
    "file": _only("bhiLkN0f:F:", "brief mime mime-type mime-encoding dereference no-dereference"),
    "git": _git,
    "hostname": _only("adfiIsA", "fqdn short domain ip-address all-ip-addresses", lambda parsed: not parsed.operands),
    "rg": _without("z", "pre", "hostname-bin", "search-zip"),
    "sed": _only("nErsuze:", "quiet silent regexp-extended separate unbuffered null-data posix expression:", _sed),
    "set": _set,
    "shuf": _only("erzi:n:", "echo repeat zero-terminated input-range: head-count:"),
    "sort": _only(
        "bcCdfghiMmnRrsuVzk:t:S:",
        """ignore-leading-blanks check? dictionary-order ignore-case general-numeric-sort human-numeric-sort month-sort
        merge numeric-sort random-sort reverse stable unique version-sort zero-terminated key: field-separator:""",
    ),
    "tar": _tar,
    "tee": _only("aip", "append", lambda parsed: set(parsed.operands) <= {"/dev/null"}),
    "tree": _without("oR"),
    "uniq": _only(
        "cdDiuzf:s:w:",
        "count repeated all-repeated? group? ignore-case unique zero-terminated skip-fields: skip-chars: check-chars:",
        _no_output_operand,
    ),
    "xxd": _xxd,
}


def is_read_only(name: str, words: list[str]) -> bool:
    return name in ALWAYS or (name in CHECKED and CHECKED[name](words))
