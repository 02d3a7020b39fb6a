"""Dynamo's `file` discovery: a file for each entry, which expires unless its owner keeps touching it."""

import asyncio
import contextlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import unquote

import orjson

from .entries import BUCKETS, LEASE_SECONDS, Entries, Entry, EntryKey

_POLL_SECONDS = 0.1
_STAGED = ".tmp_"  # Dynamo skips files whose names begin so


class FileDiscovery:
    def __init__(self) -> None:
        self._root = Path(os.environ.get("DYN_FILE_KV") or Path(tempfile.gettempdir(), "dynamo_store_kv"))
        self._published: Entries = {}

    async def follow(self, on_change: Callable[[Entries], None]) -> None:
        known: dict[tuple[EntryKey, int, int], Entry] | None = None
        while True:
            found = {}
            for kind, file in self._files():
                with contextlib.suppress(FileNotFoundError, orjson.JSONDecodeError):
                    status = file.stat()
                    if time.time() - status.st_mtime < LEASE_SECONDS:
                        version = EntryKey(kind, unquote(file.name)), status.st_ino, status.st_ctime_ns
                        found[version] = (known or {}).get(version) or orjson.loads(file.read_bytes())
            if found != known:
                on_change({key: entry for (key, *_), entry in found.items()})
            known = found
            await asyncio.sleep(_POLL_SECONDS)

    def _files(self) -> Iterator[tuple[str, Path]]:
        for kind, bucket in BUCKETS.items():
            with contextlib.suppress(FileNotFoundError):
                yield from ((kind, each) for each in (self._root / bucket).iterdir() if each.name[0] != ".")

    async def publish(self, entries: Entries) -> None:
        for key in self._published.keys() - entries.keys():
            self._path(key).unlink(missing_ok=True)
        for key, entry in entries.items():
            path = self._path(key)
            if self._published.get(key) == entry and path.exists():
                os.utime(path)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                (staged := path.with_name(f"{_STAGED}{os.urandom(8).hex()}")).write_bytes(orjson.dumps(entry))
                staged.replace(path)
        self._published = entries

    def _path(self, key: EntryKey) -> Path:
        name = re.sub(rb"[^A-Za-z0-9]", lambda match: b"%%%02X" % ord(match[0]), key.path.encode())
        return self._root / BUCKETS[key.kind] / name.decode()
