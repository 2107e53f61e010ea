"""Tells Jupyter how to start the `rlm` kernel."""

import json
import sys
from pathlib import Path

from rlm_namespace.errors import UsageError, ignoring

NAME = "rlm"
LABELS = {"display_name": "Python (rlm)", "language": "python"}
LANGUAGE = {
    "name": "python",
    "mimetype": "text/x-python",
    "file_extension": ".py",
    "pygments_lexer": "ipython3",
    "codemirror_mode": {"name": "ipython", "version": 3},
    "nbconvert_exporter": "python",
}
_MODULE = "rlm.hosts.jupyter.kernel"


def spec(*flags: str) -> str:
    # -P keeps an `rlm.py` beside the notebook out of the way.
    argv = [sys.executable, "-P", "-m", _MODULE, "-f", "{connection_file}", *flags]
    metadata = {"debugger": False, "supported_encryption": ["curve"]}
    return json.dumps({"argv": argv, **LABELS, "metadata": metadata}, indent=2) + "\n"


def file_in(data_folder: Path) -> Path:
    return data_folder / "kernels" / NAME / "kernel.json"


def install(*, dry_run: bool = False, remove: bool = False) -> str:
    """Install or remove the user's kernelspec, and say what was done."""
    from jupyter_core.paths import jupyter_data_dir

    path = file_in(Path(jupyter_data_dir()))
    try:
        present = path.read_text(encoding="utf-8", errors="replace") if path.exists() else None
        if present is not None and _MODULE not in present:
            raise UsageError(f"{path} belongs to another kernel named {NAME}; move it away first")
        if remove:
            return _remove(path, dry_run) if present else f"There is no kernelspec at {path}."
        content = _keeping_additions(path, present)
        if content == present:
            return f"The kernelspec at {path} is up to date."
        if dry_run:
            return f"Would write {path}:\n{content.rstrip()}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    except OSError as error:
        raise UsageError(f"cannot change {path}: {error.strerror}") from None
    return f"Wrote {path}. Choose the kernel {LABELS['display_name']!r} in Jupyter."


def _keeping_additions(path: Path, present: str | None) -> str:
    """The user may have added an `env`, or chosen another name to display."""
    ours = json.loads(spec())
    try:
        # Jupyter cannot read a file that an editor gave a BOM, so that one is written again.
        theirs = json.loads((present or "{}").removeprefix("\ufeff"))
        merged = ours | theirs | {"argv": ours["argv"]}
    except (ValueError, TypeError):
        raise UsageError(f"{path} is not a JSON object; mend or delete it") from None
    return json.dumps(merged, indent=2) + "\n"


def _remove(path: Path, dry_run: bool) -> str:
    if dry_run:
        return f"Would remove {path}."
    path.unlink()
    with ignoring(OSError):  # What else is in it is the user's.
        path.parent.rmdir()
    return f"Removed {path}."
