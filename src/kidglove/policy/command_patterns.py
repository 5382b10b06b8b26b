"""The rules of [commands], as written. `approval` matches them."""

from __future__ import annotations

from kidglove.policy.values import Origin

MAX_LENGTH = 4096
END = "\0"  # follows each word, so that a quoted space is not a break between words


def rule(value: str, _origin: Origin) -> str:
    text = value.strip()
    pieces(text)
    return text


def pieces(text: str) -> list[str]:
    """The literal text between the rule's wildcards. Raises ValueError."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"a rule can have at most {MAX_LENGTH} characters: end it with *")
    if END in text:
        raise ValueError("a rule cannot hold a NUL character")
    if text.startswith("Bash(") and text.endswith(")"):
        raise ValueError("write the command without Bash(...) around it")
    words = _words(text[:-2] + " *" if text.endswith(":*") else text)
    if not words or words[0] == [""]:
        raise ValueError('a rule cannot be empty: write a command, such as "git push *"')
    found = [""]
    for word in words:
        found[-1] += word[0]
        found += word[1:]
        found[-1] += END
    if len(words[-1]) > 1 and not any(words[-1]):
        found[-1] = ""  # a final ` *` also matches no word at all
    return found


def _words(text: str) -> list[list[str]]:
    """Each word is a list of the pieces between its wildcards."""
    words: list[list[str]] = []
    quote, between = "", True
    chars = iter(text)
    for char in chars:
        if not quote and char in " \t":
            between = True
            continue
        if between:
            words.append([""])
            between = False
        word = words[-1]
        if char == quote:
            quote = ""
        elif char == "\\" and quote != "'":
            escaped = next(chars, char)
            word[-1] += char + escaped if quote and escaped not in '$`"\\' else escaped
        elif quote:
            word[-1] += char
        elif char in "'\"":
            quote = char
        elif char == "*":
            word.append("")
        elif char in ";&|<>()`\r\n":
            raise ValueError(
                f"a rule matches one simple command, so an unquoted {char!r} would never match: "
                "write a rule for each command and leave out redirects, or quote the character"
            )
        elif not char.isprintable():
            raise ValueError(
                f"it holds U+{ord(char):04X}, which is invisible or only looks like a space, so it would never match: "
                "retype the rule, or quote the character"
            )
        else:
            word[-1] += char
    if quote:
        raise ValueError(f"a quote ({quote}) is never closed: close it, or put a backslash before it")
    return words
