"""Writes a session out, in the format that the file's name asks for."""

from collections.abc import Iterable
from pathlib import Path

from rlm.hosts.jupyter import story
from rlm.session.reader import Reader
from rlm_namespace.errors import UsageError


def export(store: Reader, path: Path, variable: str | None = None) -> list[Path]:
    """Returns the files that it wrote."""
    kind = path.suffix.lower()
    if kind not in (".ipynb", ".html", ".py"):
        raise UsageError(f"cannot tell what to write to {path}; end it in .ipynb, .html or .py")
    if variable is not None and kind != ".py":
        raise UsageError("--for chooses the cells of a script, so it needs -o FILE.py")
    # Each format has a slow import of its own.
    if kind == ".py":
        from rlm.hosts.jupyter import script

        return write([(path, script.render(store, variable))])
    if kind == ".html":
        from rlm.hosts.jupyter import page

        return write([(path, page.render(story.read(store)))])
    from rlm.hosts.jupyter import ipynb

    return write(ipynb.files(story.read(store), path))


def write(files: Iterable[tuple[Path, str]]) -> list[Path]:
    written = []
    for path, content in files:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode(errors="backslashreplace"))
        except OSError as error:
            raise UsageError(f"cannot write {error.filename or path}: {error.strerror}") from None
        written.append(path)
    return written
