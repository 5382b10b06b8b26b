"""From a file's bytes to a TOML document. Slow to import, so imported only once there is a file."""

import re
import tomllib

from kidglove.text import decode_file, excerpt

# tomllib needs memory quadratic in the parts of a dotted key: one long line could exhaust the host's.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")
_TOO_DEEP = "tables or lists are nested too deeply"


def parse_toml(content: bytes) -> dict[str, object]:
    """Raise ValueError with the place of a fault, but not its line's text, which may hold a secret."""
    text = text_of(content)
    if _DEEP_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as problem:
        raise ValueError(f"not valid TOML: {excerpt(str(problem))}{_hint(str(problem), text)}") from None


def text_of(content: bytes) -> str:
    """Raises ValueError for what is not text, saying how to mend it."""
    try:
        text = decode_file(content)
    except UnicodeDecodeError as problem:
        line = problem.object.count(b"\n", 0, problem.start) + 1
        raise ValueError(f"line {line} is not valid text: save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL characters: save the file as UTF-8")
    return text


def _hint(message: str, text: str) -> str:
    if "\N{NO-BREAK SPACE}" in text:
        return "; the file has no-break spaces, as pasted from a web page: retype them"
    if text.lstrip().startswith("```"):
        return "; remove the ``` lines"
    if message.startswith(("Invalid value", "Expected newline")):
        return '; text, sizes and durations go in straight quotes, as in memory = "2G"'
    return ""
