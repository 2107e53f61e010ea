"""Opens a session in JupyterLab, on a fork, so that looking never changes the evidence."""

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from rlm.hosts.jupyter import export, ipynb, kernelspec, story
from rlm.hosts.views import FILES_STAY
from rlm.session import upkeep
from rlm.session.reader import Reader
from rlm.session.visits import check_running
from rlm_namespace.errors import RLMError, UsageError


def check_installed() -> None:
    if importlib.util.find_spec("jupyterlab") is None:
        raise UsageError(
            "JupyterLab is not installed beside rlm. Install rlm-kernel[notebook], or write a "
            "notebook with `rlm export -o FILE.ipynb`."
        )


def prepare(store: Reader, at: int | None, folder: Path, *, trust: bool) -> Path:
    """Fork the session, and write its notebook in `folder`. The file is named after the fork."""
    store.state(at, signed=not trust)
    cell = store.field("cell") if at is None else at
    # What came after the cell is shown too: the failure is what the reader came for.
    on_the_line = cell in (0, *(record.cell for record in story.line_of(store)))
    told = story.read(store, None if on_the_line else cell)
    name = f"{store.name[:40]}-at-{cell}-{os.urandom(3).hex()}"
    later = (
        i for i, e in enumerate(told.entries) if isinstance(e, story.Ran) and e.record.cell > cell
    )
    note = f"The kernel holds the variables as they were here, in the fork `{name}`. {FILES_STAY}"
    told.entries.insert(next(later, len(told.entries)), story.Said("Note", note))
    store.fork(name, at)
    try:
        return export.write(ipynb.files(told, folder / f"{name}.ipynb"))[0]
    except RLMError:
        upkeep.remove(store.root, name)
        raise


def prepare_to_attach(store: Reader, folder: Path) -> Path:
    check_running(store)
    path = folder / f"{store.name[:40]}-live-{os.urandom(3).hex()}.ipynb"
    told = story.read(store, None)
    told.entries.append(story.Said("Note", "Cells from here on run in the session itself."))
    return export.write(ipynb.files(told, path))[0]


def serve(
    notebook: Path,
    variables: dict[str, str],
    *,
    attach: bool,
    port: int | None,
    browser: bool,
    trust: bool,
) -> int:
    """Run JupyterLab until it ends, and return its exit code. Its kernels get `variables`."""
    command = [sys.executable, "-P", "-m", "jupyterlab", str(notebook), "--ip=127.0.0.1"]
    command += [f"--ServerApp.root_dir={notebook.parent}"]
    command += ["--MappingKernelManager.transport_encryption=auto"]
    command += [f"--port={port}"] * (port is not None) + ["--no-browser"] * (not browser)
    # Containers often have no other user, and rlm already runs cells as this one.
    command += ["--allow-root"]
    with tempfile.TemporaryDirectory(prefix="rlm-jupyter-") as data:
        # A kernelspec of its own needs no set-up, and no `env` in the user's can redirect it.
        spec = kernelspec.spec(f"--SessionKernel.trust={trust}", f"--SessionKernel.attach={attach}")
        export.write([(kernelspec.file_in(Path(data)), spec)])
        search = os.pathsep.join(filter(None, (data, os.environ.get("JUPYTER_PATH"))))
        environment = os.environ | variables | {"JUPYTER_PATH": search}
        with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL) as server:
            previous = signal.signal(signal.SIGINT, lambda *_: server.terminate())
            try:
                return server.wait()
            finally:
                signal.signal(signal.SIGINT, previous)
