"""Writes a file so that a kill or a full disk leaves it as it was."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rlm_namespace.chunks import sync
from rlm_namespace.errors import ignoring


def rewrite(path: Path, data: bytes, *, mode_if_new: int = 0o666) -> None:
    """For a user's own. It keeps its mode and owner, and a symlink keeps pointing at it."""
    target = path.resolve()
    # A rename would get past the file's own permissions.
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only", str(path))
    with (
        drafting(target) as draft,
        open(draft, "xb", opener=partial(os.open, mode=mode_if_new)) as file,
    ):
        if target.exists():
            status = target.stat()
            with ignoring(OSError):  # Only root may give a file away.
                os.chown(draft, -1, status.st_gid)
                os.chown(draft, status.st_uid, -1)
            draft.chmod(stat.S_IMODE(status.st_mode))
        file.write(data)


@contextlib.contextmanager
def drafting(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Gives the file to write, which takes the place of `path` if the block ends well."""
    draft = path.with_name(f".rlm-{os.urandom(6).hex()}")
    try:
        yield draft
        if durable:
            sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
