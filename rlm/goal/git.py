"""What a run asks of git.

Worktrees share the repository's hooks and config, so an agent can plant either. No hook is run,
and of the programs that config names, only those that were there when the run was admitted.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import anyio

from rlm.goal.state import Origin
from rlm.session.threads import offload
from rlm_kernel.host.process import kernel_environment
from rlm_namespace.errors import RLMError, UsageError

_SETTINGS = {
    "core.hooksPath": os.devnull,
    "gc.auto": "0",
    **dict.fromkeys(("core.fsmonitor", "core.quotePath", "color.ui", "color.grep"), "false"),
    **dict.fromkeys(("commit.gpgSign", "merge.verifySignatures", "rerere.enabled"), "false"),
    **dict.fromkeys(("submodule.recurse", "maintenance.auto"), "false"),
    **dict.fromkeys(("grep.lineNumber", "grep.column"), "false"),
}
_PROGRAMS = (
    r"^(filter\..+|hook\..+|merge\..+\.driver|branch\..+\.mergeoptions|remote\..+\.promisor)$"
)
_OWN_SCOPES = ("local", "worktree")
_FROM_OUTSIDE = "use `rlm goal --sandbox` in a shell."
_READ_FILES = ("status", "diff-files", "update-index", "write-tree")
_WRITE_FILES = ("reset", "checkout", "cherry-pick", "merge")
_OLDEST = (2, 31)  # Before it, settings in the environment were ignored.
_PLAIN_MERGE = "git merge-file %A %O %B"
# Set by a hook or an alias that called us, they would aim every command at the user's checkout.
_REDIRECTS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_CACHES = ("__pycache__/", ".pytest_cache/", ".mypy_cache/", ".ruff_cache/", ".rlm/")
_LEFT_BY_SETUP = "rlm-left-by-setup"
_MARKER = r"^((<{7,}|>{7,}|\|{7,})( |$)|={7}[[:space:]]*$)"


class GitError(RLMError):
    """A git command failed."""


class Git:
    def __init__(self, top: Path, programs: Mapping[str, str] | None = None) -> None:
        """`programs` are those of an `Origin`. With none, the config is taken as it is."""
        self._top = top
        self._trusted = programs
        self._inherited = {k: v for k, v in kernel_environment(()).items() if k not in _REDIRECTS}
        self._identity: dict[str, str] | None = None
        # Two commands that list worktrees may each see the other's half made.
        self._worktrees = anyio.Lock()

    async def _programs(self, at: Path | None = None) -> dict[str, str]:
        found = await self._text("config", "-z", "--get-regexp", _PROGRAMS, at=at, ok=1)
        return dict(entry.partition("\n")[::2] for entry in found.split("\0")[:-1])

    async def _environment(self, command: str | Path, at: Path | None) -> dict[str, str]:
        environment = self._inherited | {"GIT_OPTIONAL_LOCKS": "0", "GIT_LITERAL_PATHSPECS": "1"}
        if at:  # Were its `.git` deleted, git would go up and find the user's checkout.
            environment |= {"GIT_CEILING_DIRECTORIES": str(at.parent), "GIT_WORK_TREE": str(at)}
        settings = dict(_SETTINGS)
        if self._trusted is not None:
            if not any(key.endswith(".promisor") for key in self._trusted):
                environment["GIT_ALLOW_PROTOCOL"] = "none"  # Only a partial clone fetches.
            if command in _READ_FILES + _WRITE_FILES:
                planted = await self._programs(at)
                settings |= {key: _PLAIN_MERGE * key.endswith(".driver") for key in planted}
                settings |= self._trusted
        # Unlike `-c`, these can name a key that holds an equals sign.
        first = int(environment.get("GIT_CONFIG_COUNT") or 0)
        for number, (key, value) in enumerate(settings.items(), first):
            environment |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        environment["GIT_CONFIG_COUNT"] = str(first + len(settings))
        return environment | (self._identity or {})

    async def _bytes(
        self, *arguments: str | Path, at: Path | None = None, input: bytes = b"", ok: int = 0
    ) -> bytes:
        command: list[str | Path] = ["git", "-C", at or self._top, *arguments]
        env = await self._environment(arguments[0], at)

        def run() -> subprocess.CompletedProcess[bytes]:
            # In a session of its own, git finishes even if we are killed, and leaves no lock.
            return subprocess.run(
                command, input=input, capture_output=True, env=env, start_new_session=True
            )

        try:
            done = await offload(run)
        except FileNotFoundError:
            raise UsageError("a goal needs git, which is not on PATH; install it") from None
        if done.returncode not in (0, ok):
            said = (done.stderr or done.stdout).decode(errors="replace").strip()
            raise GitError(f"git {arguments[0]} failed: {said}")
        return done.stdout

    async def _text(
        self, *arguments: str | Path, at: Path | None = None, input: bytes = b"", ok: int = 0
    ) -> str:
        output = await self._bytes(*arguments, at=at, input=input, ok=ok)
        return output.decode(errors="replace").removesuffix("\n")

    async def _names(self, *arguments: str, at: Path | None = None) -> list[str]:
        return (await self._text(*arguments, at=at)).split("\0")[:-1]

    # The user's checkout

    async def origin(self, confines: Path | None = None) -> Origin:
        """Refuses a checkout from which no run can start. `confines` is the caller's sandbox."""
        version = await self._text("version")
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
            raise UsageError(f"a goal needs git 2.31 or later, and this is {version}")
        try:
            top = await self._text("rev-parse", "--show-toplevel")
        except GitError as error:
            absent = "not a git repository" in str(error)
            raise UsageError(
                f"a goal needs a git repository, and {self._top} is not in one"
                + ("; run `git init` and commit your files" if absent else f" that works: {error}")
            ) from None
        refuse_beyond(confines, top)
        self._trusted = programs = await self._programs()
        if confines and (own := await self._unvouched(programs)):
            raise UsageError(
                f"the repository's own config sets {own[0]}, which git would obey outside the "
                f"sandbox, and a cell may have written it. If you trust it, {_FROM_OUTSIDE}"
            )
        if not (commit := await self.resolve("HEAD")):
            raise UsageError("the repository has no commit yet; commit your files first")
        if changed := await self._uncommitted():
            names = ", ".join(changed[:5]) + f" and {len(changed) - 5} more" * (len(changed) > 5)
            raise UsageError(f"there are uncommitted changes to {names}; commit or stash them")
        for name in ("rlm", "rlm/goal"):  # A name cannot be both a branch and a folder of them.
            if await self.resolve(f"refs/heads/{name}"):
                raise UsageError(
                    f"a run's branches are named rlm/goal/…, which git refuses while there is a "
                    f"branch {name}; rename it with `git branch -m {name} NAME`"
                )
        prefix = await self._text("rev-parse", "--show-prefix")
        origin = Origin(top, prefix, await self._branch(), commit, programs)
        if not origin.folder.is_dir():
            raise UsageError(f"the path {origin.folder} is not UTF-8 text; rename the folder")
        return origin

    async def _unvouched(self, programs: Mapping[str, str]) -> list[str]:
        """Those that are not as the user's or the system's config has them."""
        found = await self._text("config", "-z", "--show-scope", "--get-regexp", _PROGRAMS, ok=1)
        fields = found.split("\0")[:-1]
        entries = zip(fields[::2], fields[1::2], strict=True)
        theirs = {e.partition("\n")[::2] for scope, e in entries if scope not in _OWN_SCOPES}
        return [key for key, value in programs.items() if (key, value) not in theirs]

    async def _uncommitted(self) -> list[str]:
        flags = "--porcelain", "-z", "--no-renames", "-uno", "--ignore-submodules=dirty"
        return [entry[3:] for entry in await self._names("status", *flags)]

    async def _branch(self) -> str:
        return (await self._text("symbolic-ref", "-q", "HEAD", ok=1)).removeprefix("refs/heads/")

    async def deliver(self, origin: Origin, commit: str) -> str:
        """Fast-forward the user's branch, or else say why not."""
        if not origin.branch:
            return "HEAD was detached"
        if await self._branch() != origin.branch:
            return f"{origin.branch} is no longer checked out"
        if (tip := await self.resolve("HEAD")) == commit:
            return ""
        if tip != origin.commit:
            return f"{origin.branch} has moved"
        if await self._uncommitted():
            return "the checkout has uncommitted changes"
        try:
            await self._fast_forward(self._top, commit)
        except GitError as error:
            said = str(error).removeprefix("git merge failed: ").removeprefix("error: ")
            return f"git refused the fast-forward ({' '.join(said.split())})"
        return ""

    async def _fast_forward(self, checkout: Path, commit: str) -> None:
        flags = "--ff-only", "--no-overwrite-ignore", "--no-squash", "--no-autostash"
        await self._bytes("merge", *flags, commit, at=checkout)

    # Commits and branches

    async def resolve(self, name: str) -> str:
        return await self._text("rev-parse", "-q", "--verify", f"{name}^{{commit}}", ok=1)

    async def contains(self, commit: str, ancestor: str) -> bool:
        if commit == ancestor:
            return True
        return await self._text("merge-base", commit, ancestor, ok=1) == ancestor

    async def move(self, branch: str, commit: str) -> None:
        """A person may have checked the branch out, and their files must then move with it."""
        async with self._worktrees:
            listing = await self._text("worktree", "list", "--porcelain")
        for first, *facts in (block.split("\n") for block in listing.split("\n\n")):
            checkout = Path(first.removeprefix("worktree "))
            if f"branch refs/heads/{branch}" in facts and checkout.is_dir():
                return await self._fast_forward(checkout, commit)
        await self._bytes("update-ref", f"refs/heads/{branch}", commit)
        return None

    async def forget(self, branch: str) -> None:
        await self._bytes("update-ref", "-d", f"refs/heads/{branch}")

    async def changed(self, old: str, new: str) -> list[str]:
        flags = "-r", "-z", "--name-only"
        return [] if old == new else await self._names("diff-tree", *flags, old, new)

    async def diff(self, old: str, new: str) -> str:
        return await self._text("diff-tree", "-r", "-M", "--patch-with-stat", old, new)

    async def marked(self, commit: str, sides: Sequence[str]) -> list[str]:
        """The files with conflict markers, other than lines that one of the `sides` had."""

        async def lines(at: str) -> set[str]:
            found = await self._text("grep", "-I", "-z", "-E", _MARKER, at, ok=1)
            return {line.removeprefix(f"{at}:") for line in found.split("\n") if line}

        new = await lines(commit)
        for side in sides if new else ():
            new -= await lines(side)
        return sorted({line.partition("\0")[0] for line in new})

    # The run's worktrees

    async def add(self, path: Path, commit: str, branch: str = "") -> None:
        """A fresh worktree, in place of any that is there."""
        await offload(_delete, path)
        async with self._worktrees:
            flags = "--force", "--force", "--no-checkout", "--detach"
            await self._bytes("worktree", "add", *flags, path, commit)
        if branch:
            await self.settle(path, branch, commit)
        await self._bytes("reset", "--hard", at=path)  # There, other config may be included.

    async def remove(self, path: Path) -> None:
        """`worktree prune` would also forget worktrees that are not ours."""
        if path.exists():
            await offload(_delete, path)
            async with self._worktrees:
                await self._bytes("worktree", "remove", "--force", "--force", path, ok=128)

    async def overlook_untracked(self, path: Path) -> None:
        """What is untracked now, after `setup`, is never committed."""
        (await self._private(path)).write_bytes(await self._untracked(path))

    async def _untracked(self, path: Path) -> bytes:
        caches = (f"--exclude={name}" for name in _CACHES)
        return await self._bytes("ls-files", "-zo", "--exclude-standard", *caches, at=path)

    async def _private(self, path: Path) -> Path:
        return Path(await self._text("rev-parse", "--absolute-git-dir", at=path), _LEFT_BY_SETUP)

    async def snapshot(self, path: Path, parent: str, message: str) -> str:
        """The worktree's files as one commit on `parent`, whatever was committed there since.

        With no change, that is `parent` itself.
        """
        new = set((await self._untracked(path)).split(b"\0")[:-1])
        if new and (record := await self._private(path)).exists():
            new -= set(record.read_bytes().split(b"\0"))
        # `git add` would run git in each submodule, under that one's config.
        flags = "-z", "--name-status", "--no-renames", "--ignore-submodules=dirty"
        fields = (await self._bytes("diff-files", *flags, at=path)).split(b"\0")[:-1]
        changes = list(zip(fields[::2], fields[1::2], strict=True))
        gone = {name for kind, name in changes if kind == b"D"}
        await self._update_index(path, gone, "--force-remove")
        kept = {name for _, name in changes} - gone | {n for n in new if not n.endswith(b"/")}
        await self._update_index(path, kept, "--add", "--remove", "--replace")
        tree = await self._text("write-tree", at=path)
        if tree == await self._text("rev-parse", f"{parent}^{{tree}}"):
            return parent
        await self._identify()
        words = message.replace("\0", "").encode(errors="replace")
        return await self._text("commit-tree", "--no-gpg-sign", "-p", parent, tree, input=words)

    async def _update_index(self, path: Path, names: set[bytes], *flags: str) -> None:
        if listing := b"".join(name + b"\0" for name in names):
            await self._bytes("update-index", *flags, "-z", "--stdin", at=path, input=listing)

    async def settle(self, path: Path, branch: str, commit: str) -> None:
        """Put a worktree on `branch` at its snapshot, wherever an agent had taken it."""
        await self._bytes("update-ref", f"refs/heads/{branch}", commit)
        await self._bytes("symbolic-ref", "HEAD", f"refs/heads/{branch}", at=path)

    async def apply(self, path: Path, commit: str) -> list[str]:
        """Replay a commit's changes in a worktree. Returns the files in conflict."""
        await self._identify()
        await self._bytes("reset", "--hard", at=path)  # `setup` may have changed a tracked file.
        try:
            await self._bytes("cherry-pick", "--no-commit", commit, at=path)
        except GitError:
            if conflicts := await self._unmerged(path):
                return conflicts
            raise
        return []

    async def join(self, path: Path, commit: str) -> str:
        """Merge a person's commit in a worktree. Returns the result, or nothing on a conflict."""
        await self._identify()
        await self._bytes("merge", "--ff", "--no-edit", "--no-gpg-sign", commit, at=path, ok=1)
        return "" if await self._unmerged(path) else await self._text("rev-parse", "HEAD", at=path)

    async def _unmerged(self, path: Path) -> list[str]:
        entries = await self._names("ls-files", "-z", "--unmerged", at=path)
        return sorted({entry.partition("\t")[2] for entry in entries})

    async def take_ours(self, path: Path, file: str) -> None:
        """A generator may read its last output, and would choke on markers."""
        await self._bytes("checkout", "--ours", "--", file, at=path, ok=1)

    async def _identify(self) -> None:
        if self._identity is None:
            identity: dict[str, str] = {}
            for key, fallback in (("name", "rlm"), ("email", "rlm@localhost")):
                if not await self._text("config", f"user.{key}", ok=1):
                    names = (f"GIT_{who}_{key.upper()}" for who in ("AUTHOR", "COMMITTER"))
                    identity |= {name: os.environ.get(name) or fallback for name in names}
            self._identity = identity


def refuse_beyond(confines: Path | None, top: str) -> None:
    """A run reads the whole repository, and in the end writes to its checkout."""
    if confines and not Path(top).is_relative_to(confines.resolve()):
        raise UsageError(
            f"this session is sandboxed in {confines}, and a goal works on all of {top}. Start "
            f"the session there, or {_FROM_OUTSIDE}"
        )


def _delete(path: Path) -> None:
    """Tests and build tools leave read-only folders behind, which `rmtree` cannot empty."""
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        subprocess.run(["chmod", "-R", "u+rwX", path], capture_output=True)
        shutil.rmtree(path)
