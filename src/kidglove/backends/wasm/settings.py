"""What a client asks of the spawner, as plain data."""

from __future__ import annotations

import marshal

from kidglove.record import Record


class Settings(Record):
    folders: tuple[tuple[str, bool], ...]  # (path, whether it is writable)
    links: tuple[tuple[str, str], ...]  # other names for them
    cache: str
    toolchain: str
    python: str  # the compiled component, which may be yet to be built
    memory: int
    fuel: int | None
    pids: int | None
    processors: tuple[int, ...]
    largest_file: int | None
    landlock_abi: int  # 0: no second layer

    def encode(self) -> bytes:
        return marshal.dumps(self._asdict())

    @classmethod
    def decode(cls, data: bytes) -> Settings:
        """Only for what the client sent."""
        return cls(**marshal.loads(data))
