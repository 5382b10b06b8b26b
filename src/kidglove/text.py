"""Reading and showing text that came from a user or a sandbox."""

_PLAIN_IN_SHELL = frozenset("@%+=:,./-_")


def decode_file(content: bytes, errors: str = "strict") -> str:
    """The text of a file as an editor saved it: UTF-8, -16 or -32, without its byte order mark, and with LF endings."""
    from json import detect_encoding

    return content.decode(detect_encoding(content), errors).replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """Escape what a terminal would act on: control characters, direction marks, undecodable bytes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shell_word(text: str) -> str:
    """Quote text so that it is one inert word when pasted into a shell."""
    if text and all(char.isalnum() or char in _PLAIN_IN_SHELL for char in text):
        return text
    return "'" + printable(text).replace("'", "'\\''") + "'"
