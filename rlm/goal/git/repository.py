"""A run's commits and branches, which are kept in the user's repository."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import anyio

from rlm.goal.changes import Patch
from rlm.goal.git.runner import Runner

_MARKER = r"^((<{7,}|>{7,}|\|{7,})( |$)|={7}[[:space:]]*$)"


class Git:
    def __init__(self, checkout: Path, programs: Mapping[str, str]) -> None:
        """`checkout` is the user's, and `programs` are those of its `Origin`."""
        self.run = Runner(checkout, programs)
        self.listing_worktrees = anyio.Lock()
        """Two commands that list worktrees may each see the other's half made."""
        self._identified = False

    # The user's checkout

    async def uncommitted(self) -> list[str]:
        flags = "--porcelain", "--no-renames", "-uno", "--ignore-submodules=dirty"
        return [entry[3:] for entry in await self.run.fields("status", *flags)]

    async def current_branch(self) -> str:
        """Empty if HEAD is detached."""
        name = await self.run.text("symbolic-ref", "-q", "HEAD", ok=1)
        return name.removeprefix("refs/heads/")

    async def fast_forward(self, commit: str, at: Path | None = None) -> None:
        flags = "--ff-only", "--no-overwrite-ignore", "--no-squash", "--no-autostash"
        await self.run.at(at or self.run.folder).output("merge", *flags, commit)

    # Commits and branches

    async def resolve(self, name: str) -> str:
        return await self.run.text("rev-parse", "-q", "--verify", f"{name}^{{commit}}", ok=1)

    async def contains(self, commit: str, ancestor: str) -> bool:
        if commit == ancestor:
            return True
        return await self.run.text("merge-base", commit, ancestor, ok=1) == ancestor

    async def move(self, branch: str, commit: str) -> None:
        """A person may have checked the branch out, and their files must then move with it."""
        if checkout := await self._checkout_of(branch):
            await self.fast_forward(commit, checkout)
        else:
            await self.run.output("update-ref", f"refs/heads/{branch}", commit)

    async def _checkout_of(self, branch: str) -> Path | None:
        async with self.listing_worktrees:
            listing = await self.run.text("worktree", "list", "--porcelain")
        for first, *facts in (block.split("\n") for block in listing.split("\n\n")):
            if f"branch refs/heads/{branch}" in facts:
                # A submodule's checkout is listed as its folder in `.git/modules`.
                if await self.current_branch() == branch:
                    return self.run.folder
                if (path := Path(first.removeprefix("worktree "))).joinpath(".git").exists():
                    return path
        return None

    async def may_rewrite(self, branch: str, base: str, trailer: str) -> bool:
        """Not once a person has checked the branch out, or has committed to it."""
        tip = await self.resolve(f"refs/heads/{branch}")
        if tip not in ("", base) and trailer not in await self.run.text("cat-file", "-p", tip):
            return False
        return not await self._checkout_of(branch)

    async def forget(self, branch: str) -> None:
        await self.run.output("update-ref", "-d", f"refs/heads/{branch}")

    async def commit(self, tree: str, parent: str, message: str) -> str:
        """With no change, that is `parent` itself."""
        if tree == await self.run.text("rev-parse", f"{parent}^{{tree}}"):
            return parent
        await self.identify()
        words = message.replace("\0", "").encode(errors="replace")
        return await self.run.text("commit-tree", "--no-gpg-sign", "-p", parent, tree, input=words)

    async def changed(self, old: str, new: str) -> list[str]:
        if old == new:
            return []
        return await self.run.fields("diff-tree", "-r", "--name-only", old, new)

    async def blob(self, commit: str, path: str) -> bytes:
        """Empty if it has no such file."""
        return await self.run.output("cat-file", "blob", f"{commit}:{path}", ok=128)

    async def patches(self, old: str, new: str) -> list[Patch]:
        fields = iter(await self.run.fields("diff-tree", "-r", "-M", "--name-status", old, new))
        whole = await self.run.text("diff-tree", "-r", "-M", "--patch", old, new)
        texts = iter(re.split(r"^(?=diff --git )", whole, flags=re.M)[1:])
        patches = []
        for status in fields:
            was = next(fields)
            path = next(fields) if status.startswith("R") else was
            # A file that became a link, or the reverse, has two patches.
            text = next(texts) + (next(texts) if status == "T" else "")
            patches.append(Patch(status[0], was, path, text))
        return patches

    async def marked(self, commit: str, sides: Sequence[str]) -> list[str]:
        """The files with conflict markers, other than lines that one of the `sides` had."""
        # As text, because lock files are often given the attribute `-diff`, and still get markers.
        flags = "-r", "-z", "--name-only", "--text", f"-G{_MARKER}"
        listing = await self.run.output("diff-tree", *flags, sides[0], commit)
        if not (suspects := list(map(os.fsdecode, listing.split(b"\0")[:-1]))):
            return []

        async def lines(at: str) -> set[str]:
            found = await self.run.text("grep", "-azE", _MARKER, at, "--", *suspects, ok=1)
            return {line.removeprefix(f"{at}:") for line in found.split("\n") if line}

        new = await lines(commit)
        for side in sides:
            new -= await lines(side)
        return sorted({line.partition("\0")[0] for line in new})

    async def identify(self) -> None:
        """Commits are the user's, or else ours. Git's variables and `author.*` outrank both."""
        if self._identified:
            return
        email = os.environ.get("EMAIL") or "rlm@localhost"
        for key, fallback in {"user.name": "rlm", "user.email": email}.items():
            if not await self.run.text("config", key, ok=1):
                self.run.settings[key] = fallback
        self._identified = True
