import contextlib
import errno
import resource
import subprocess
import sys

import pytest


class SmallDisk:
    """A real ENOSPC."""

    def __init__(self, folder):
        self._ballast = folder / "ballast"

    @contextlib.contextmanager
    def full(self, room=0):
        with self._ballast.open("wb", buffering=0) as file:
            with pytest.raises(OSError) as caught:
                while True:
                    file.write(bytes(1 << 16))
            assert caught.value.errno == errno.ENOSPC
            file.truncate(file.tell() - room)
        try:
            yield
        finally:
            self._ballast.unlink()


@pytest.fixture
def small_disk(project):
    (folder := project / ".rlm").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", folder]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not allowed here")
    yield SmallDisk(folder)
    subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def file_limit(kernel, room):
    """Needs no privilege. It binds the kernel, and this process, which is the host."""
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs prlimit")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        for pid in (0, kernel):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (room, before[1]))
        yield
    finally:
        for pid in (0, kernel):
            with contextlib.suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


@pytest.fixture(params=["tmpfs", "rlimit"])
def no_room(request):
    """Within `with no_room(kernel, room):`, a write fails after `room` bytes."""
    if request.param == "rlimit":
        return file_limit
    disk = request.getfixturevalue("small_disk")
    return lambda kernel, room: disk.full(room)
