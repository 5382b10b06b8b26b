"""What must outlive the server, in SQLite: sandboxes that have been paused, and snapshots."""

import asyncio
import fcntl
import json
import os
import secrets
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import TypeVar

from kidglove.errors import KidgloveError
from kidglove.service.records import Defaults, SandboxRecord, SnapshotRecord
from kidglove.service.stored_snapshots import StoreError

VERSION = 2  # It only added fields to the records, each with a default.
_SCHEMA = f"""
BEGIN;
CREATE TABLE identity (instance TEXT NOT NULL, secret TEXT NOT NULL);
CREATE TABLE records (kind TEXT, tenant TEXT, id TEXT, fields TEXT NOT NULL, PRIMARY KEY (kind, tenant, id));
PRAGMA user_version = {VERSION};
"""
_KINDS = {SandboxRecord: "sandbox", SnapshotRecord: "snapshot"}

Record = SandboxRecord | SnapshotRecord
R = TypeVar("R", SandboxRecord, SnapshotRecord)


class Database:
    """One server holds the folder at a time. A write has reached the disk when it returns."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._path = f"{folder}/service.db"
        self._lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise KidgloveError(f"another server is using {folder}: give this one its own XDG_STATE_HOME") from None
        os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600))
        self._writer = ThreadPoolExecutor(1, "kidglove-database")
        try:
            self._connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
            self._prepare()
        except sqlite3.Error as error:
            raise self._damaged(error) from None

    def _prepare(self) -> None:
        run = self._connection.execute
        version = run("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise KidgloveError(f"{self._path} was written by a newer kidglove: upgrade this one")
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON"):
            run(f"PRAGMA {pragma}")
        if not version:
            self._connection.executescript(_SCHEMA)
            run("INSERT INTO identity VALUES (?, ?)", (secrets.token_hex(8), secrets.token_hex(32)))
            run("COMMIT")
        elif version < VERSION:
            run(f"PRAGMA user_version = {VERSION}")
        self.instance: str
        self.secret: str  # from which each sandbox's tokens are derived
        self.instance, self.secret = run("SELECT instance, secret FROM identity").fetchone()

    def all(self, kind: type[R]) -> list[R]:
        try:
            rows = self._connection.execute("SELECT fields FROM records WHERE kind = ?", (_KINDS[kind],))
            tables = (json.loads(fields) for (fields,) in rows)
            return [kind(**table | {"defaults": Defaults(**table.get("defaults", {}))}) for table in tables]
        except (sqlite3.Error, ValueError, TypeError, AttributeError) as error:
            raise self._damaged(error) from None

    async def put(self, record: Record) -> None:
        await self._write("REPLACE INTO records VALUES (?, ?, ?, ?)", *_key(record), json.dumps(asdict(record)))

    async def delete(self, record: Record) -> None:
        await self._write("DELETE FROM records WHERE kind = ? AND tenant = ? AND id = ?", *_key(record))

    def close(self) -> None:
        self._writer.shutdown()
        self._connection.close()
        os.close(self._lock)

    async def _write(self, statement: str, *values: str) -> None:
        try:
            await asyncio.wrap_future(self._writer.submit(self._connection.execute, statement, values))
        except sqlite3.Error as error:
            raise StoreError(f"cannot write {self._path}: {error}") from None

    def _damaged(self, error: Exception) -> KidgloveError:
        return KidgloveError(f"cannot read {self._path} ({error}): restore it, or move it away to start afresh")


def _key(record: Record) -> tuple[str, str, str]:
    return _KINDS[type(record)], record.tenant, record.id
