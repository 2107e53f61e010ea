"""Checking, freeing and removing what is stored."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rlm.session.reader import Reader
from rlm.session.root import DATABASE, SessionInUseError, StateRoot
from rlm_namespace.chunks import DamagedChunkError
from rlm_namespace.database import Database
from rlm_namespace.errors import StoreError


class Problem(NamedTuple):
    session: str
    names: list[str]
    reason: str
    current: bool
    """Whether it costs the newest state, rather than an earlier one alone."""


class Freed(NamedTuple):
    chunks: int
    bytes: int
    busy: list[str]
    """Sessions that were not thinned, because they are in use."""


def verify(root: StateRoot, names: Sequence[str]) -> tuple[int, list[Problem]]:
    """Read every record and chunk of these sessions. Returns the count of chunks, and problems."""
    verdicts: dict[bytes, str] = {}
    problems: list[Problem] = []
    for name in names:
        root.existing(name)
        try:
            with contextlib.closing(Reader.read(root, name)) as store:
                found = list(_problems(store, verdicts))
        except StoreError as error:
            found = [Problem(name, [], str(error), True)]
        problems += [problem for i, problem in enumerate(found) if problem not in found[:i]]
    return len(verdicts), problems


def _problems(store: Reader, verdicts: dict[bytes, str]) -> Iterator[Problem]:
    if (verdict := store.database.value("PRAGMA integrity_check")) != "ok":
        yield Problem(store.name, [], f"its database is damaged: {verdict}", True)
    with store.root.chunks.lock():
        for current, group, names in store.history.all_groups():
            if group is None:
                yield Problem(store.name, names, "the record is damaged", current)
                continue
            for address in set(group.chunks()) - verdicts.keys():
                try:
                    store.root.chunks.read(address)
                    verdicts[address] = ""
                except DamagedChunkError as error:
                    verdicts[address] = str(error)
            if reason := next(filter(None, map(verdicts.get, group.chunks())), ""):
                yield Problem(store.name, names, reason, current)


def collect(root: StateRoot, *, keep: int | None = None, thin: Sequence[str] = ()) -> Freed:
    """Delete the chunks that nothing refers to, after cutting `thin` to their last `keep` cells."""
    if not root.chunks.folder.exists():
        return Freed(0, 0, [])
    busy = []
    for name in thin if keep is not None else ():
        try:
            _thin(root, name, keep or 0)
        except SessionInUseError:
            busy.append(name)
    with root.explaining(), root.chunks.lock(exclusive=True):
        wanted: set[bytes] = set()
        # A session that cannot be read raises here, before anything of its own could be deleted.
        for name in root.names():
            with contextlib.closing(Reader.read(root, name)) as store:
                for _, group, _ in store.history.all_groups():
                    wanted.update(group.chunks() if group else ())
        return Freed(*root.chunks.sweep(wanted), busy)


def _thin(root: StateRoot, name: str, keep: int) -> None:
    path = root.existing(name) / DATABASE
    with root.lock(name), contextlib.closing(Reader(root, name, Database(path))) as store:
        oldest = store.database.value(
            "SELECT min(kept) FROM "
            "(SELECT ifnull(saved, base) AS kept FROM cells ORDER BY number DESC LIMIT ?)",
            keep,
        )
        oldest = store.history.head if oldest is None else oldest
        with store.database.transaction():
            store.history.thin(oldest)
            store.database.query("UPDATE session SET oldest = max(oldest, ?)", oldest)
        store.database.query("VACUUM")


def remove(root: StateRoot, name: str) -> None:
    """Its values stay in the store, which forks may share, until `collect`."""
    folder = root.existing(name)
    with root.lock(name), root.explaining(), root.chunks.lock():
        (folder / DATABASE).unlink()  # From here on it is gone, whatever becomes of the rest.
        shutil.rmtree(folder)
