"""A virtual environment, as its files describe it. Nothing in it is run."""

import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self


class Venv(NamedTuple):
    folder: Path
    version: tuple[int, int]
    home: Path
    """The folder of the interpreter that made it."""

    @classmethod
    def at(cls, folder: Path) -> Self | None:
        config = folder / "pyvenv.cfg"
        text = os.fsdecode(config.read_bytes()) if config.is_file() else ""
        version = re.search(r"^version(?:_info)? *= *(\d+)\.(\d+)", text, re.M)
        home = re.search(r"^home *= *(.*\S)", text, re.M)
        return version and home and cls(folder, (int(version[1]), int(version[2])), Path(home[1]))

    @classmethod
    def of(cls, executable: str) -> Self | None:
        return cls.at(Path(executable).parent.parent)

    @property
    def executable(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def is_ours(self) -> bool:
        return self.folder.resolve() == Path(sys.prefix).resolve()

    @property
    def _library(self) -> str:
        return "python{}.{}".format(*self.version)

    @property
    def packages(self) -> Path:
        return self.folder / "lib" / self._library / "site-packages"

    def installations(self) -> list[Path]:
        """The Python that it was made from. Its links may be planted, so they are checked."""
        candidates = self.executable.resolve().parent.parent, self.home.parent
        return [one for one in candidates if any(one.glob(f"lib*/{self._library}/os.py"))]

    def editable_folders(self, project: Path) -> Iterator[Path]:
        """The folders of `project` that it imports from in place."""
        for file in sorted(filter(Path.is_file, self.packages.glob("*.pth"))):
            lines = os.fsdecode(file.read_bytes()).splitlines()
            yield from (Path(line) for line in lines if Path(line).is_relative_to(project))
        for file in sorted(self.packages.glob("__editable__*finder.py")):  # setuptools made it.
            mapping = "".join(re.findall(r"^MAPPING\b.*", os.fsdecode(file.read_bytes()), re.M))
            folders = (Path(path).parent for _, path in re.findall(r""": (['"])(.+?)\1""", mapping))
            yield from (folder for folder in folders if folder.is_relative_to(project))


def activated(executable: str, environment: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """Variables under which a shell's `python`, `pip` and `pytest` are this interpreter's."""
    folders, variables = [os.path.dirname(executable)], {}
    if venv := Venv.of(executable):
        variables["VIRTUAL_ENV"] = str(venv.folder)
        folders.append(str(_stand_ins(executable, scratch / "bin")))
    return variables | {"PATH": os.pathsep.join([*folders, *os.get_exec_path(environment)])}


def _stand_ins(executable: str, folder: Path) -> Path:
    """Where it lacks these, as uv's environments lack pip, the shell would find another's."""
    python, uv = shlex.quote(executable), shlex.quote(str(uv_program()))
    version = f'case "$1" in -V|--version) exec echo "uv pip, for" {python};; esac'
    pip = f"{version}\nexec {uv} pip"
    commands = {"pip": pip, "pip3": pip, "pytest": f"exec {python} -m pytest"}
    return _scripts(folder, commands)


def importing_from(
    worktree: Path, checkout: Path, venv: Venv | None, environment: Mapping[str, str], scratch: Path
) -> dict[str, str]:
    """Variables under which what is installed from `checkout` is imported from `worktree`."""
    (site := scratch / "site").mkdir()
    shutil.copyfile(Path(__file__).with_name("worktree_site.py"), site / "sitecustomize.py")
    # In the sandbox, the checkout is not there for an import to be found in.
    sources = venv.editable_folders(checkout) if venv else ()
    folders = [site, *(worktree / one.relative_to(checkout) for one in sources)]
    ours = os.pathsep.join(map(str, folders))
    inherited = filter(None, [environment.get("PYTHONPATH")])
    # `PYTHONPATH=tests pytest` would undo all this, so the usual programs put it back.
    search, quoted = os.pathsep.join(os.get_exec_path(environment)), shlex.quote(ours)
    restore = (
        f'case ":$PYTHONPATH:" in *:{quoted}:*) ;;\n'
        f'*) export PYTHONPATH={quoted}"${{PYTHONPATH:+:$PYTHONPATH}}";; esac'
    )
    if len(folders) > 1:
        restore += '\ncase "$1" in -I|-E) shift;; esac'  # They would have PYTHONPATH ignored.
    programs = {name: shutil.which(name, path=search) for name in ("python", "python3", "pytest")}
    commands = {n: f"{restore}\nexec {shlex.quote(path)}" for n, path in programs.items() if path}
    return {
        "RLM_CHECKOUT": str(checkout),
        "RLM_WORKTREE": str(worktree),
        "PYTHONPATH": os.pathsep.join([ours, *inherited]),
        "PATH": os.pathsep.join([str(_scripts(site / "bin", commands)), search]),
    }


@contextmanager
def tracing_imports() -> Iterator[dict[str, str]]:
    """Variables under which a Python that is not led into the worktree leaves its bytecode."""
    with tempfile.TemporaryDirectory(prefix="rlm-traces-", ignore_cleanup_errors=True) as folder:
        yield {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}


def imported_from_checkout(variables: Mapping[str, str]) -> Path | None:
    """A file that was, under the variables of `importing_from` and `tracing_imports`."""
    if "RLM_CHECKOUT" not in variables:
        return None
    checkout, worktree = Path(variables["RLM_CHECKOUT"]), Path(variables["RLM_WORKTREE"])
    traces = Path(variables["PYTHONPYCACHEPREFIX"], *checkout.parts[1:])
    for trace in traces.rglob("*.pyc"):
        source = trace.relative_to(traces).with_name(trace.name.partition(".")[0] + ".py")
        # An environment inside the checkout is in no worktree, unless as a link.
        own = (worktree / source).resolve()
        if own.is_relative_to(worktree) and own.is_file() and "site-packages" not in source.parts:
            return checkout / source
    return None


def _scripts(folder: Path, commands: Mapping[str, str]) -> Path:
    folder.mkdir()
    for name, command in commands.items():
        (folder / name).write_bytes(os.fsencode(f'#!/bin/sh\n{command} "$@"\n'))
        (folder / name).chmod(0o700)
    return folder


def uv_program() -> Path:
    from uv import find_uv_bin

    return Path(find_uv_bin())
