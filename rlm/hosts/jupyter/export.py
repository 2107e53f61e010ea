"""Writes a session out, in the format that the file's name asks for."""

from collections.abc import Iterable
from pathlib import Path

from rlm.hosts.jupyter import story
from rlm.session.reader import Reader
from rlm_namespace.errors import UsageError
from rlm_namespace.exports import write_stamped


def export(
    store: Reader, path: Path, variable: str | None = None, *, force: bool = False
) -> list[Path]:
    """Returns the files that it wrote."""
    kind = path.suffix.lower()
    if kind not in (".ipynb", ".html", ".py"):
        raise UsageError(f"cannot tell what to write to {path}; end it in .ipynb, .html or .py")
    if variable is not None and kind != ".py":
        raise UsageError("--for chooses the cells of a script, so it needs -o FILE.py")
    # Each format has a slow import of its own.
    if kind == ".py":
        from rlm.hosts.jupyter import script

        return write([(path, script.render(store, variable))], force=force)
    if kind == ".html":
        from rlm.hosts.jupyter import page

        return write([(path, page.render(story.read(store)))], force=force)
    from rlm.hosts.jupyter import ipynb

    return write(ipynb.files(story.read(store), path), force=force)


def write(files: Iterable[tuple[Path, str]], *, force: bool = False) -> list[Path]:
    contents = dict(files)
    write_stamped(contents, force=force)
    return list(contents)
