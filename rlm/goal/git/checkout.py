"""The user's checkout: whether a run can start from it, and bringing the result back."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from rlm.goal.git.repository import Git
from rlm.goal.git.runner import PROGRAMS, GitError, Runner, setting
from rlm.goal.state import Origin
from rlm.wording import listing
from rlm_namespace.errors import UsageError

_OLDEST = (2, 31)  # Before it, settings in the environment were ignored.
_OWN_SCOPES = ("local", "worktree")
_LOADS_HERE = re.compile(r"python[\d.]*['\"]? -[mc]\b|\b(npx|make|(npm|uv|cargo|go) run)\b")
_FROM_OUTSIDE = "use `rlm goal --sandbox` in a shell."


async def admit(folder: Path, confines: Path | None = None) -> Origin:
    """Refuses a checkout from which no run can start. `confines` is the caller's sandbox."""
    runner = Runner(folder)
    top = await _top(runner)
    refuse_beyond(confines, top)
    programs = await runner.programs()
    if confines and (own := await _unvouched(runner, programs)):
        raise UsageError(
            f"the repository's own config sets {own[0]}, which git would obey outside the "
            f"sandbox, and a cell may have written it. If you trust it, {_FROM_OUTSIDE}"
        )
    git = Git(folder, programs)
    if not (commit := await git.resolve("HEAD")):
        raise UsageError("the repository has no commit yet; commit your files first")
    if changed := await git.uncommitted():
        raise UsageError(
            f"there are uncommitted changes to {listing(changed)}; commit or stash them"
        )
    for name in ("rlm", "rlm/goal"):  # A name cannot be both a branch and a folder of them.
        if await git.resolve(f"refs/heads/{name}"):
            raise UsageError(
                f"a run's branches are named rlm/goal/…, which git refuses while there is a "
                f"branch {name}; rename it with `git branch -m {name} NAME`"
            )
    prefix = await runner.text("rev-parse", "--show-prefix")
    origin = Origin(top, prefix, await git.current_branch(), commit, programs)
    if not origin.folder.is_dir():
        raise UsageError(f"the path {origin.folder} is not UTF-8 text; rename the folder")
    return origin


async def _top(runner: Runner) -> str:
    version = await runner.text("version")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        raise UsageError(f"a goal needs git 2.31 or later, and this is {version}")
    try:
        return await runner.text("rev-parse", "--show-toplevel")
    except GitError as error:
        absent = "not a git repository" in error.said
        raise UsageError(
            f"a goal needs a git repository, and {runner.folder} is not in one"
            + ("; run `git init` and commit your files" if absent else f" that works: {error}")
        ) from None


def refuse_beyond(confines: Path | None, top: str) -> None:
    """A run reads the whole repository, and in the end writes to its checkout."""
    if confines and not Path(top).is_relative_to(confines.resolve()):
        raise UsageError(
            f"this session is sandboxed in {confines}, and a goal works on all of {top}. Start "
            f"the session there, or {_FROM_OUTSIDE}"
        )


def refuse_programs_of_the_repository(origin: Origin) -> None:
    """Git starts a filter in a worktree, outside the sandbox, and agents write what lies there."""
    for key, command in origin.programs.items():
        words = [word for word in re.findall(r"[\w.@+/-]+", command) if not word.startswith("/")]
        names_a_file = any(os.path.isfile(Path(origin.top, word)) for word in words)
        if key.startswith(("filter.", "merge.")) and (names_a_file or _LOADS_HERE.search(command)):
            raise UsageError(
                f"git's {key} runs `{command}`, which can load files of the repository, so an "
                "agent's code would run outside the sandbox. Name a program by its absolute path."
            )


async def _unvouched(runner: Runner, programs: Mapping[str, str]) -> list[str]:
    """Those that are not as the user's or the system's config has them."""
    fields = await runner.fields("config", "--show-scope", "--get-regexp", PROGRAMS, ok=1)
    entries = zip(fields[::2], fields[1::2], strict=True)
    theirs = {setting(entry) for scope, entry in entries if scope not in _OWN_SCOPES}
    return [key for key, value in programs.items() if (key, value) not in theirs]


async def deliver(git: Git, origin: Origin, commit: str) -> str:
    """Fast-forward the user's branch, or else say why not."""
    if not origin.branch:
        return "HEAD was detached"
    if await git.current_branch() != origin.branch:
        return f"{origin.branch} is no longer checked out"
    if (tip := await git.resolve("HEAD")) == commit:
        return ""
    if tip != origin.commit:
        return f"{origin.branch} has moved"
    if await git.uncommitted():
        return "the checkout has uncommitted changes"
    try:
        await git.fast_forward(commit)
    except GitError as error:
        said = " ".join(error.said.removeprefix("error: ").split())
        return f"git refused the fast-forward ({said})"
    return ""
