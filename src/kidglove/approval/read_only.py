"""The commands that change nothing and run nothing else, given their arguments."""

from __future__ import annotations

from collections.abc import Callable

from kidglove.approval import git
from kidglove.approval.options import Options, Parsed
from kidglove.approval.shell import variables
from kidglove.approval.shell.variables import names
from kidglove.approval.shell.words import GAP, Several, Split, could_be_flag
from kidglove.approval.text_programs import awk_only_prints, sed_only_prints

# No option of these writes. What the builtins among them can evaluate is checked in builtins.py.
ALWAYS = names(
    """: [ arch b2sum basename break cat cd cksum cmp column comm continue cut df diff dirname dirs du echo egrep exit
    expand expr factor false fgrep fmt fold free getconf grep groups head hexdump id join jq let locale logname ls
    md5sum nl nproc numfmt od paste popd pr printenv printf ps pushd pwd read readlink realpath return rev seq sha1sum
    sha224sum sha256sum sha384sum sha512sum shift sleep stat strings sum tac tail test tr true tsort tty type uname
    unexpand uptime users wait wc whereis which who whoami zcat"""
)

Check = Callable[[list[str]], bool]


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
    "git": git.is_read_only,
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
