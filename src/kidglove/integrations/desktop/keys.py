"""From characters, and the names that models give keys, to X11's key symbols."""

import re
import unicodedata

from kidglove.text import excerpt

SHIFT, CAPS_LOCK = 0xFFE1, 0xFFE5
_TAB, _RETURN = 0xFF09, 0xFF0D
_UNICODE = 0x1000000
_MOST_KEYS = 8

_SPECIAL = {
    "backspace": 0xFF08,
    "tab": _TAB,
    "return enter": _RETURN,
    "pause": 0xFF13,
    "scrolllock": 0xFF14,
    "escape esc": 0xFF1B,
    "home": 0xFF50,
    "left arrowleft": 0xFF51,
    "up arrowup": 0xFF52,
    "right arrowright": 0xFF53,
    "down arrowdown": 0xFF54,
    "pageup prior pgup": 0xFF55,
    "pagedown next pgdn": 0xFF56,
    "end": 0xFF57,
    "print printscreen": 0xFF61,
    "insert ins": 0xFF63,
    "menu contextmenu": 0xFF67,
    "numlock": 0xFF7F,
    "kpenter": 0xFF8D,
    "kpmultiply": 0xFFAA,
    "kpadd": 0xFFAB,
    "kpsubtract": 0xFFAD,
    "kpdecimal": 0xFFAE,
    "kpdivide": 0xFFAF,
    "shift shiftl": SHIFT,
    "shiftr": 0xFFE2,
    "ctrl control controll": 0xFFE3,
    "controlr": 0xFFE4,
    "capslock": CAPS_LOCK,
    "alt altl option": 0xFFE9,
    "altr": 0xFFEA,
    "super superl meta cmd command win windows": 0xFFEB,
    "superr": 0xFFEC,
    "delete del": 0xFFFF,
}
_PUNCTUATION = """space exclam quotedbl numbersign dollar percent ampersand apostrophe parenleft parenright asterisk
plus comma minus period slash colon semicolon less equal greater question at bracketleft backslash bracketright
asciicircum underscore grave braceleft bar braceright asciitilde"""
_NAMED = {
    **{name: keysym for names, keysym in _SPECIAL.items() for name in names.split()},
    **dict(zip(_PUNCTUATION.split(), b""" !"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~""", strict=True)),
    **{f"f{number}": 0xFFBD + number for number in range(1, 25)},
    **{f"kp{digit}": ord(str(digit)) for digit in range(10)},
}


def of_text(text: str) -> tuple[int, ...]:
    return tuple(map(_of_character, text.replace("\r\n", "\n")))


def of_combination(text: str) -> tuple[int, ...]:
    """Such as "ctrl+shift+Tab" or "ctrl++". A lone letter keeps its case."""
    if len(text) == 1:
        return (_of_character(text),)
    return of_names(re.split(r"(?<=[^+])\+", text))


def of_names(names: list[str]) -> tuple[int, ...]:
    if len(names) > _MOST_KEYS:
        raise ValueError(f"at most {_MOST_KEYS} keys can be pressed together")
    return tuple(_of_name(name.strip() or name) for name in names)


def _of_name(name: str) -> int:
    if len(name) == 1:
        return _of_character(name.lower() if name.isascii() else name)
    try:
        return _NAMED[name.lower().replace("_", "")]
    except KeyError:
        raise ValueError(
            f"there is no key {excerpt(name)}: name keys as in Return, Page_Down or ctrl+s, and use `type` for text"
        ) from None


def _of_character(character: str) -> int:
    if character in "\r\n\t":
        return _TAB if character == "\t" else _RETURN
    code = ord(character)
    if unicodedata.category(character) in ("Cc", "Cs"):
        raise ValueError(f"U+{code:04X} is not a character that can be typed: press a key instead")
    return code if code <= 0xFF else _UNICODE + code
