"""Cuts a fork off from the program's files, so that code which runs in it can change nothing."""

import ctypes
import errno
import fcntl
import mmap
import os
import stat
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any

_COPIED = 16 << 20
"""A larger file or mapping is made read-only instead."""
_WRITING = os.O_WRONLY | os.O_RDWR
_CHANGES = ("os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.truncate", "sqlite3.connect")
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _NO_NEW_PRIVILEGES = 444, 445, 446, 38
_LANDLOCK_WRITES, _LANDLOCK_TRUNCATE = 0b1_1111_1111_0010, 1 << 14
_MAP_FIXED = 0x10


def isolate(scratch: str, outbox: Path, pipe: int, board: mmap.mmap) -> None:
    """Only these four can be written to afterwards. `scratch` becomes the temporary folder."""
    tempfile.tempdir = os.environ["TMPDIR"] = scratch
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor != pipe:
            _replace(descriptor)
    if sys.platform == "linux":
        _unshare_memory(ctypes.addressof(ctypes.c_char.from_buffer(board)))
    folders = os.path.realpath(scratch), os.path.realpath(outbox)
    if not _landlock(folders):
        sys.addaudithook(lambda event, arguments: _refuse_changes(folders, event, arguments))


def _replace(descriptor: int) -> None:
    """A file keeps its position and what can be read from it. All else leads nowhere."""
    try:
        found, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
    except OSError:
        return  # It was the listing's own.
    if not stat.S_ISREG(found.st_mode):
        if not stat.S_ISDIR(found.st_mode):
            _move(os.open(os.devnull, os.O_RDWR), descriptor)
        return
    access, position = flags & os.O_ACCMODE, os.lseek(descriptor, 0, os.SEEK_CUR)
    too_large = access == os.O_RDWR and found.st_size > _COPIED
    if sys.platform == "linux" and (access == os.O_RDONLY or too_large):
        stand_in = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    else:
        stand_in, _ = tempfile.mkstemp()
        if access != os.O_WRONLY:
            os.write(stand_in, os.pread(descriptor, _COPIED, 0))
        os.ftruncate(stand_in, found.st_size)
        fcntl.fcntl(stand_in, fcntl.F_SETFL, flags & os.O_APPEND)
    os.lseek(stand_in, position, os.SEEK_SET)
    _move(stand_in, descriptor)


def _move(source: int, target: int) -> None:
    os.dup2(source, target)
    os.close(source)


def _unshare_memory(but: int) -> None:
    """Such as a memory-mapped array, or the index of SQLite's log."""
    libc = ctypes.CDLL(None)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, _ = line.split(maxsplit=2)
        start, end = (int(address, 16) for address in span.split(b"-"))
        if access != b"rw-s" or start == but:
            continue
        place = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        if end - start > _COPIED:
            libc.mprotect(*place, mmap.PROT_READ)
        else:
            content = ctypes.string_at(start, end - start)
            private = _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            libc.mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE, private, -1, ctypes.c_long(0))
            ctypes.memmove(start, content, len(content))


def _landlock(folders: tuple[str, ...]) -> bool:
    """Linux 5.13 can hold C code and subprocesses to it too. Returns whether it does."""
    libc = ctypes.CDLL(None)
    if sys.platform != "linux" or (version := libc.syscall(_CREATE_RULESET, None, 0, 1)) < 1:
        return False
    rights = _LANDLOCK_WRITES | (_LANDLOCK_TRUNCATE if version >= 3 else 0)
    rules = libc.syscall(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for path, allowed in (*((folder, rights) for folder in folders), (os.devnull, 0b10)):
        rule = struct.pack("=Qi", allowed, os.open(path, os.O_RDONLY))
        libc.syscall(_ADD_RULE, rules, 1, rule, 0)
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    return bool(libc.syscall(_RESTRICT_SELF, rules, 0) == 0)


def _refuse_changes(folders: tuple[str, ...], event: str, arguments: tuple[Any, ...]) -> None:
    if event in _CHANGES or (event == "open" and arguments[2] & _WRITING):
        path = arguments[0]
        if type(path) is not int and not os.path.realpath(os.fsdecode(path)).startswith(folders):
            raise PermissionError(errno.EACCES, "saving may change no file", path)
