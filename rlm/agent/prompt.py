"""The system prompt. A session makes it once, and keeps it byte for byte."""

from collections.abc import Iterable, Iterator
from importlib.resources import files
from pathlib import Path
from string import Template

from rlm_kernel.mounts import Mount, brief
from rlm_namespace.errors import UsageError

_MAX_INSTRUCTIONS = 256 << 10
_SANDBOXED = "Cells run in a sandbox, and can write only there and in /tmp.\n"


def function_lines(mounts: Iterable[Mount]) -> Iterator[str]:
    for mount in mounts:
        others = []
        for path, signature, doc in mount.signatures():
            if mount.featured is None or path.rpartition(".")[2] in mount.featured:
                yield f"{path}{brief(signature)}  # {doc}".partition("\n")[0].removesuffix("  # ")
            else:
                others.append(path.rpartition(".")[2])
        if others:
            yield f"{mount.name}.{{{', '.join(others)}}}"
        if mount.lesson:
            yield mount.lesson


def system_prompt(mounts: Iterable[Mount], cwd: Path, *, sandboxed: bool) -> str:
    template = Template(files(__package__).joinpath("prompt.md").read_text(encoding="utf-8"))
    prompt = template.substitute(functions="\n".join(function_lines(mounts)), cwd=cwd)
    parts = [prompt, _SANDBOXED] if sandboxed else [prompt]
    return "\n".join([*parts, *_instructions(cwd, sandboxed)]).strip()


def _instructions(cwd: Path, sandboxed: bool) -> Iterator[str]:
    """Each `AGENTS.md` from the repository's top down to the working directory."""
    folders = [cwd, *cwd.parents]
    top = next((i for i, folder in enumerate(folders) if (folder / ".git").exists()), 0)
    for path in (folder / "AGENTS.md" for folder in reversed(folders[: top + 1])):
        # A sandboxed cell could make it a link to what only the host may read.
        if not path.is_file() or (sandboxed and path.resolve().parent != path.parent):
            continue
        if path.stat().st_size > _MAX_INSTRUCTIONS:
            raise UsageError(f"{path} is over 256 KiB, which is too long for every request")
        try:
            text = path.read_text(encoding="utf-8-sig").strip()
        except UnicodeDecodeError:
            raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        if text:
            yield f"# The project's instructions, from {path}\n\n{text}\n"
