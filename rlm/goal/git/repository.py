"""A run's commits, branches and worktrees."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import anyio

from rlm.goal.git.runner import GitError, Runner
from rlm.session.threads import offload

_CACHES = ("__pycache__/", ".pytest_cache/", ".mypy_cache/", ".ruff_cache/", ".rlm/")
_LEFT_BY_SETUP = "rlm-left-by-setup"
_MARKER = r"^((<{7,}|>{7,}|\|{7,})( |$)|={7}[[:space:]]*$)"


class Git:
    def __init__(self, checkout: Path, programs: Mapping[str, str]) -> None:
        """`checkout` is the user's, and `programs` are those of its `Origin`."""
        self._run = Runner(checkout, programs)
        self._identified = False
        # Two commands that list worktrees may each see the other's half made.
        self._worktrees = anyio.Lock()

    # The user's checkout

    async def uncommitted(self) -> list[str]:
        flags = "--porcelain", "--no-renames", "-uno", "--ignore-submodules=dirty"
        return [entry[3:] for entry in await self._run.fields("status", *flags)]

    async def current_branch(self) -> str:
        """Empty if HEAD is detached."""
        name = await self._run.text("symbolic-ref", "-q", "HEAD", ok=1)
        return name.removeprefix("refs/heads/")

    async def fast_forward(self, commit: str, at: Path | None = None) -> None:
        flags = "--ff-only", "--no-overwrite-ignore", "--no-squash", "--no-autostash"
        await self._run.output("merge", *flags, commit, at=at or self._run.folder)

    # Commits and branches

    async def resolve(self, name: str) -> str:
        return await self._run.text("rev-parse", "-q", "--verify", f"{name}^{{commit}}", ok=1)

    async def contains(self, commit: str, ancestor: str) -> bool:
        if commit == ancestor:
            return True
        return await self._run.text("merge-base", commit, ancestor, ok=1) == ancestor

    async def move(self, branch: str, commit: str) -> None:
        """A person may have checked the branch out, and their files must then move with it."""
        if checkout := await self._checkout_of(branch):
            await self.fast_forward(commit, checkout)
        else:
            await self._run.output("update-ref", f"refs/heads/{branch}", commit)

    async def _checkout_of(self, branch: str) -> Path | None:
        async with self._worktrees:
            listing = await self._run.text("worktree", "list", "--porcelain")
        for first, *facts in (block.split("\n") for block in listing.split("\n\n")):
            if f"branch refs/heads/{branch}" in facts:
                # A submodule's checkout is listed as its folder in `.git/modules`.
                if await self.current_branch() == branch:
                    return self._run.folder
                if (path := Path(first.removeprefix("worktree "))).joinpath(".git").exists():
                    return path
        return None

    async def forget(self, branch: str) -> None:
        await self._run.output("update-ref", "-d", f"refs/heads/{branch}")

    async def changed(self, old: str, new: str) -> list[str]:
        if old == new:
            return []
        return await self._run.fields("diff-tree", "-r", "--name-only", old, new)

    async def diff(self, old: str, new: str) -> str:
        return await self._run.text("diff-tree", "-r", "-M", "--patch-with-stat", old, new)

    async def marked(self, commit: str, sides: Sequence[str]) -> list[str]:
        """The files with conflict markers, other than lines that one of the `sides` had."""
        # As text, because lock files are often given the attribute `-diff`, and still get markers.
        flags = "-r", "-z", "--name-only", "--text", f"-G{_MARKER}"
        listing = await self._run.output("diff-tree", *flags, sides[0], commit)
        if not (suspects := list(map(os.fsdecode, listing.split(b"\0")[:-1]))):
            return []

        async def lines(at: str) -> set[str]:
            found = await self._run.text("grep", "-azE", _MARKER, at, "--", *suspects, ok=1)
            return {line.removeprefix(f"{at}:") for line in found.split("\n") if line}

        new = await lines(commit)
        for side in sides:
            new -= await lines(side)
        return sorted({line.partition("\0")[0] for line in new})

    # The run's worktrees

    async def add(self, path: Path, commit: str, branch: str = "") -> None:
        """A fresh worktree, in place of any that is there."""
        await offload(_delete, path)
        async with self._worktrees:
            flags = "--force", "--force", "--no-checkout", "--detach"
            await self._run.output("worktree", "add", *flags, path, commit)
        if branch:
            await self.settle(path, branch, commit)
        await self._run.output("reset", "--hard", at=path)  # There, other config may be included.

    async def remove(self, path: Path) -> None:
        """`worktree prune` would also forget worktrees that are not ours."""
        if path.exists():
            await offload(_delete, path)
            async with self._worktrees:
                await self._run.output("worktree", "remove", "--force", "--force", path, ok=128)

    async def overlook_untracked(self, path: Path) -> None:
        """What is untracked now, after `setup`, is never committed."""
        (await self._record_of_setup(path)).write_bytes(await self._untracked(path))

    async def _untracked(self, path: Path) -> bytes:
        caches = (f"--exclude={name}" for name in _CACHES)
        return await self._run.output("ls-files", "-zo", "--exclude-standard", *caches, at=path)

    async def _record_of_setup(self, path: Path) -> Path:
        own = await self._run.text("rev-parse", "--absolute-git-dir", at=path)
        return Path(own, _LEFT_BY_SETUP)

    async def snapshot(self, path: Path, parent: str, message: str) -> str:
        """The worktree's files as one commit on `parent`, whatever was committed there since.

        With no change, that is `parent` itself.
        """
        await self._stage(path)
        tree = await self._run.text("write-tree", at=path)
        if tree == await self._run.text("rev-parse", f"{parent}^{{tree}}"):
            return parent
        await self._identify()
        words = message.replace("\0", "").encode(errors="replace")
        return await self._run.text("commit-tree", "--no-gpg-sign", "-p", parent, tree, input=words)

    async def _stage(self, path: Path) -> None:
        """`git add` would run git in each submodule, under that one's config."""
        new = set((await self._untracked(path)).split(b"\0")[:-1])
        if new and (record := await self._record_of_setup(path)).exists():
            new -= set(record.read_bytes().split(b"\0"))
        flags = "-z", "--name-status", "--no-renames", "--ignore-submodules=dirty"
        fields = (await self._run.output("diff-files", *flags, at=path)).split(b"\0")[:-1]
        changes = list(zip(fields[::2], fields[1::2], strict=True))
        gone = {name for kind, name in changes if kind == b"D"}
        await self._update_index(path, gone, "--force-remove")
        edited = {name for _, name in changes} - gone
        added = {name for name in new if not name.endswith(b"/")}  # That is a repository.
        await self._update_index(path, edited | added, "--add", "--remove", "--replace")

    async def _update_index(self, path: Path, names: set[bytes], *flags: str) -> None:
        if listing := b"".join(name + b"\0" for name in names):
            await self._run.output("update-index", *flags, "-z", "--stdin", at=path, input=listing)

    async def settle(self, path: Path, branch: str, commit: str) -> None:
        """Put a worktree on `branch` at its snapshot, wherever an agent had taken it."""
        await self._run.output("update-ref", f"refs/heads/{branch}", commit)
        await self._run.output("symbolic-ref", "HEAD", f"refs/heads/{branch}", at=path)

    async def apply(self, path: Path, commit: str) -> list[str]:
        """Replay a commit's changes in a worktree. Returns the files in conflict."""
        await self._identify()
        # `setup` may have changed a tracked file.
        await self._run.output("reset", "--hard", at=path)
        return await self._conflicts_of(path, "cherry-pick", "--no-commit", commit)

    async def join(self, path: Path, commit: str) -> str:
        """Merge a person's commit in a worktree. Returns the result, or nothing on a conflict."""
        await self._identify()
        if await self._conflicts_of(path, "merge", "--ff", "--no-edit", "--no-gpg-sign", commit):
            return ""
        return await self._run.text("rev-parse", "HEAD", at=path)

    async def _conflicts_of(self, path: Path, command: str, *arguments: str) -> list[str]:
        try:
            await self._run.output(command, *arguments, at=path)
        except GitError:  # A conflict has the exit code of other failures.
            if entries := await self._run.fields("ls-files", "--unmerged", at=path):
                return sorted({entry.partition("\t")[2] for entry in entries})
            raise
        return []

    async def take_ours(self, path: Path, file: str) -> None:
        """A generator may read its last output, and would choke on markers."""
        await self._run.output("checkout", "--ours", "--", file, at=path, ok=1)

    async def _identify(self) -> None:
        """Commits are the user's, or else ours. Git's variables and `author.*` outrank both."""
        if self._identified:
            return
        email = os.environ.get("EMAIL") or "rlm@localhost"
        for key, fallback in {"user.name": "rlm", "user.email": email}.items():
            if not await self._run.text("config", key, ok=1):
                self._run.settings[key] = fallback
        self._identified = True


def _delete(path: Path) -> None:
    """Tests and build tools leave read-only folders behind, which `rmtree` cannot empty."""
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        subprocess.run(["chmod", "-R", "u+rwX", path], capture_output=True)
        shutil.rmtree(path)
