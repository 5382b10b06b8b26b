"""Saying no."""

from __future__ import annotations


class Refusal(Exception):
    """The texts are shown to the sandbox and logged, so they hold no secret and no query string.

    `grant` is the entry of `network.allow` that would lift the refusal, where it is sensible to propose one.
    """

    def __init__(self, reason: str, fix: str, *, grant: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.fix = fix
        self.grant = grant
