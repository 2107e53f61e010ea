"""What a kernel sees under bubblewrap. It starts from nothing, so no socket or secret slips in."""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlm_kernel.host.process import UNATTENDED
from rlm_namespace.errors import UsageError

_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix/store"),
    *("/sys/devices/system/cpu", "/sys/fs/cgroup", "/var/cache/fontconfig"),
)
_HARMLESS = ("PATH", "LANG", "LANGUAGE", "TZ", "TERM", "USER", "LOGNAME", "LD_LIBRARY_PATH")
_OURS = ("RLM_DEPTH", "RLM_IN_GOAL", *UNATTENDED)


def bubblewrap() -> str:
    if found := shutil.which("bwrap"):
        return found
    raise UsageError(
        "the sandbox needs bubblewrap (Linux only), and `bwrap` is not on PATH. Install it, as "
        "with `apt install bubblewrap`."
    )


def too_wide(folder: Path) -> bool:
    """Whether showing it would show the home folder's secrets."""
    home, folder = Path.home().resolve(), folder.resolve()
    return home.is_relative_to(folder) or folder == home / ".local"


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    workspace: Path
    readable: Sequence[Path]
    """Shown read-only, unless they lie in the workspace."""
    protected: Sequence[Path]
    """Shown read-only, wherever they lie."""
    hidden: Sequence[Path]
    state: Mapping[Path, bool]
    """What is shown of the hidden folders, and whether it is writable."""
    network: bool
    pass_env: Collection[str]

    def command(self, folder: Path, cwd: Path) -> list[str]:
        """`folder` holds the kernel's sockets."""
        # Root would otherwise keep the right to undo these mounts.
        command = [bubblewrap(), "--unshare-all", "--cap-drop", "ALL", "--as-pid-1"]
        if self.network:
            command.append("--share-net")
        command += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        hidden = [path for path in (one.resolve() for one in self.hidden) if path.is_dir()]
        # A later mount covers an earlier one, so the outer folders go first.
        for path, kind in sorted(self._mounts(folder, hidden).items(), key=lambda m: m[0].parts):
            command += [kind, str(path)] if kind == "--tmpfs" else [kind, str(path), str(path)]
        for path in (*hidden, Path("/")):
            command += ["--remount-ro", str(path)]
        return [*command, "--chdir", str(cwd), "--"]

    def _mounts(self, folder: Path, hidden: Sequence[Path]) -> dict[Path, str]:
        workspace = self.workspace
        shown = [*map(Path, _SYSTEM), Path("/etc/resolv.conf").resolve(), *self.readable]
        mounts = {path: "--ro-bind-try" for path in shown if not path.is_relative_to(workspace)}
        guarded = dict.fromkeys((*self.protected, *_git_files(workspace)), "--ro-bind-try")
        guarded |= dict.fromkeys(hidden, "--tmpfs")
        for path in guarded:
            # Only a mount point cannot be renamed, and replaced with a copy.
            above = (one for one in path.parents if one.is_relative_to(workspace))
            mounts |= dict.fromkeys(above, "--bind")
        mounts |= guarded | dict.fromkeys((workspace, folder), "--bind")
        return mounts | {p: "--bind" if w else "--ro-bind-try" for p, w in self.state.items()}

    def environment(self, wanted: Mapping[str, str]) -> dict[str, str]:
        """Of what is inherited from the host, only what is known to hold no secret."""
        passed = {*_HARMLESS, *_OURS, *self.pass_env}
        return {
            name: value
            for name, value in wanted.items()
            if name in passed or name.startswith(("LC_", "PYTHON")) or os.environ.get(name) != value
        } | {"HOME": "/tmp"}


def _git_files(workspace: Path) -> Iterator[Path]:
    """Those that name programs for git to run, and a linked worktree's repository."""
    git = workspace / ".git"
    if git.is_symlink():
        return
    if git.is_dir():
        (git / "hooks").mkdir(exist_ok=True)
        named = [git / "hooks", git / "config", git / "config.worktree"]
        for pattern in ("modules/*/hooks", "modules/*/config", "worktrees/*/commondir"):
            named += git.glob(pattern)
        yield from (path for path in named if path.resolve() == path)
    elif git.is_file():
        yield git
        own = workspace / os.fsdecode(git.read_bytes()).removeprefix("gitdir:").strip()
        # A cell may have written this file, so the repository must vouch for it.
        own = own.resolve()
        back = own / "gitdir"
        linked = own.parent.name == "worktrees" and back.is_file()
        if linked and (own / os.fsdecode(back.read_bytes()).strip()).resolve() == git:
            yield own.parents[1]
