"""Writes a user's own file so that a kill or a full disk leaves it as it was."""

import contextlib
import errno
import os
import stat
from functools import partial
from pathlib import Path

from rlm_namespace.chunks import sync


def rewrite(path: Path, data: bytes, *, mode_if_new: int = 0o666) -> None:
    """It keeps its mode and owner, and a symlink keeps pointing at it."""
    target = path.resolve()
    # A rename would get past the file's own permissions.
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only", str(path))
    draft = target.with_name(f".rlm-{os.urandom(6).hex()}")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode_if_new)) as file:
            if target.exists():
                status = target.stat()
                with contextlib.suppress(OSError):  # Only root may give a file away.
                    os.chown(draft, -1, status.st_gid)
                    os.chown(draft, status.st_uid, -1)
                draft.chmod(stat.S_IMODE(status.st_mode))
            file.write(data)
        sync(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
