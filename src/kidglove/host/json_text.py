"""Writing JSON with the standard library's own encoder, but without `json`, which imports `re` in order to read."""

from _json import encode_basestring_ascii, make_encoder


def _refuse(value: object) -> None:
    raise TypeError(f"{type(value).__name__} has no form in JSON")


_pieces = make_encoder(None, _refuse, encode_basestring_ascii, None, ":", ",", False, False, True)


def encode(value: object) -> bytes:
    """On one line, in ASCII."""
    return "".join(_pieces(value, 0)).encode()
