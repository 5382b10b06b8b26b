"""Which of a command's escape sequences reach the person's terminal. Pure.

Only whole, known sequences pass. So none can write or read the clipboard, name a file, or have the terminal type its
title or its screen back, and none can be put together from the pieces that are left.
"""

import re

LONGEST = 16 << 20  # of one sequence, which may be a picture

_STRING_END = rb"(?:\x1b\\|\x07)"
_TEXT = rb"(?:[^\x00-\x1f\xc2]|\xc2[\xa0-\xbf])*+"
# Titles, colours, the folder, links, notifications, the pointer's shape, text sizes and shells' marks.
_COMMANDS = rb"(?:[0-24789]|1[0-9]|22|66|99|104|11[0-9]|133|633|777)"
_KEPT = b"|".join(
    (
        # Not: reports of the title, a checksum or the attributes of the screen, and printing it.
        rb"\[(?!(?:[0-9;:]*;)?0*2[01](?:[;:][0-9;:]*+)?t|[0-9;:]*+(?:\*y|#\|)|\??[0-9;]*+i)"
        rb"[<=>?]?[0-9;:]*+[ -/]*+[@-~]",
        rb"\](?!9;[5-79]\d*;|9;[5-7]\D)" + _COMMANDS + rb"(?:;" + _TEXT + rb")?" + _STRING_END,
        rb"\]1337;File=(?=[^:\x1b\x07]*inline=1)[ -~]*+" + _STRING_END,
        rb"P[0-9;]*+q[ -~\r\n]*+\x1b\\",  # a sixel picture
        rb'P(?:\+q[0-9A-Fa-f;]*+|\$q(?:[mrs]|[ "][pq]))\x1b\\',  # questions about what the terminal can do
        rb"_G(?![^;\x1b]*t=[^d])[ -~]*+\x1b\\",  # a picture of kitty's, unless it is to come from a file
        rb"[ -/]++[0-~]|[0-9:;<=>?@A-OQ-Wa-jl-~]",
    )
)
_OTHER_STRING = rb"[PX^_k](?:[^\x1b]|\x1b\x1b)*+"  # tmux's form for passing a sequence on doubles its escapes.
_DROPPED = rb"\[[0-?]*+[ -/]*+[@-~]|\][^\x1b\x07]*+%b|%b\x1b\\" % (_STRING_END, _OTHER_STRING)
_UNFINISHED = rb"(?:\[[0-?]*+[ -/]*+|[ -/]*+|(?:\][^\x1b\x07]*+|%b)\x1b?)\Z" % _OTHER_STRING
# ENQ asks for the terminal's answerback text, and U+0080 to U+009F are short forms of escapes.
_TOKEN = re.compile(
    rb"\x1b(?:(?P<kept>%b)|%b|(?P<unfinished>%b)|)|\x05|\xc2(?:(?P<cut>\Z)|[\x80-\x9f]|(?![\xa0-\xbf]))"
    % (_KEPT, _DROPPED, _UNFINISHED)
)
_STRAY = re.compile(rb"\x1bP(?![0-9;]*+q)[^\n]*+\n")
_CONTROL = re.compile(rb"[\x1b\x05\xc2]")
_LONG = 4096


class EscapeFilter:
    def __init__(self) -> None:
        self._held = bytearray()

    def feed(self, data: bytes) -> bytes:
        """A sequence that is cut off is held back until the rest comes."""
        is_in_string = len(self._held) > _LONG and not self._held.endswith(b"\x1b")
        self._held += data
        if is_in_string and b"\x1b" not in data and b"\x07" not in data and not self._is_hopeless(self._held):
            return b""  # Searching all that is held again would take quadratic time.
        data, self._held = bytes(self._held), bytearray()
        return _TOKEN.sub(self._replace, data)

    @staticmethod
    def _is_hopeless(start: bytes | bytearray) -> bool:
        """Stray bytes can look like the start of a string, which must not swallow all that follows."""
        return len(start) > LONGEST or (start[1:2] != b"P" and b"\n" in start[-(1 << 16) :])

    def _replace(self, match: re.Match[bytes]) -> bytes:
        if match.lastgroup == "kept":
            return match[0]
        if match.lastgroup == "unfinished" and (self._is_hopeless(match[0]) or _STRAY.match(match[0])):
            return _CONTROL.sub(b"", match[0])
        if match.lastgroup:
            self._held += match[0]
        return b""
