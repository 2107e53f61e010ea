"""The repository that an agent finds in its folder.

It borrows the user's objects, and has no remote, so its stash, branches, tags and config are its
own. The engine takes no commit from it.
"""

import logging
import os
import re
import shutil
from pathlib import Path

from rlm.goal.git.runner import GitError, Runner, setting

_log = logging.getLogger(__name__)
_ALTERNATES = ".git/objects/info/alternates"
_LEFT_A_COMMIT = re.compile(r"^checkout: moving from ([0-9a-f]{40,}) to", re.M)
_INHERITED = (
    r"^((user|author|committer|filter)\..+|merge\..+\.driver|submodule\..+\.url"
    r"|core\.(autocrlf|eol|filemode|symlinks|excludesfile|attributesfile))$"
)


def borrowed_objects(folder: Path) -> list[Path]:
    file = folder / _ALTERNATES
    lines = os.fsdecode(file.read_bytes()).splitlines() if file.is_file() else []
    return list(map(Path, lines))


async def create(users: Runner, folder: Path, commit: str, branch: str) -> None:
    """`git clone` would copy a shallow repository, and fetch from a partial one."""
    asked = "--path-format=absolute", "--git-common-dir", "--show-object-format"
    place, _, hash = (await users.text("rev-parse", *asked)).rpartition("\n")
    common, git_dir, clone = Path(place), folder / ".git", users.at(folder)
    plain = clone.given(GIT_DEFAULT_REF_FORMAT="files")  # So that refs can be written at once.
    await plain.output("init", "--template=", f"--object-format={hash}")
    for name in ("shallow", "info/exclude", "info/attributes"):
        if (common / name).is_file():
            (git_dir / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(common / name, git_dir / name)
    # Build tools take a version from the tags.
    refs = await users.output("for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    own = f"{commit} refs/heads/{branch}\n" if branch else ""
    (git_dir / "packed-refs").write_bytes(own.encode() + refs)
    (git_dir / "HEAD").write_text(f"ref: refs/heads/{branch}\n" if branch else f"{commit}\n")
    (folder / _ALTERNATES).write_bytes(os.fsencode(common / "objects") + b"\n")
    flags = "--local", "--includes", "--get-regexp"
    for key, value in map(setting, await users.fields("config", *flags, _INHERITED, ok=1)):
        await clone.output("config", "--add", "--", key, value)


async def staged(users: Runner, folder: Path) -> set[str] | None:
    """The files in the agent's index, unless it has removed or replaced its repository."""
    if not (folder / _ALTERNATES).is_file() or not (folder / ".git/index").is_file():
        return None
    try:
        return set(await users.at(folder).paths("ls-files"))
    except GitError as error:
        _log.info("The index in %s cannot be read: %s", folder, error)
        return None


async def work_set_aside(users: Runner, folder: Path) -> list[str]:
    """Its other worktrees, and its commits that are neither the user's nor checked out."""
    if not (folder / ".git").is_dir():
        return []
    clone = users.at(folder)
    try:
        flags = "--format=%(objectname) %(refname:short)", "--no-merged=HEAD"
        lines = (await clone.text("for-each-ref", *flags)).splitlines()
        tips = [line.split(" ", 1) for line in lines]
        moves = await clone.text("reflog", "--format=%gs", ok=128)
        for commit in dict.fromkeys(_LEFT_A_COMMIT.findall(moves)):
            if not await clone.text("for-each-ref", f"--contains={commit}", ok=129):
                outside = await clone.text("rev-list", "-1", commit, "^HEAD", ok=128)
                tips += [[commit, commit[:10]]] if outside else []
        asked = "".join(f"{commit}\n" for commit, _ in tips).encode()
        missing = await users.text("cat-file", "--batch-check", input=asked) if tips else ""
    except GitError as error:
        _log.info("The refs in %s cannot be read: %s", folder, error)
        return ["whatever it holds"]
    links = (file.read_bytes().strip() for file in folder.glob(".git/worktrees/*/gitdir"))
    others = [os.path.dirname(os.fsdecode(link)) for link in links if os.path.exists(link)]
    return [name for commit, name in tips if f"{commit} missing" in missing] + others


async def is_published(users: Runner, folder: Path) -> bool:
    """Whether another clone could fetch the commit that a submodule is at."""
    try:
        return bool(await users.at(folder).text("for-each-ref", "--contains=HEAD", "refs/remotes"))
    except GitError as error:
        _log.info("The submodule %s cannot be read: %s", folder, error)
        return False
