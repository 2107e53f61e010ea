"""Runs git so that it behaves alike for every user, whatever an agent has done to its config.

An agent outside the sandbox can plant hooks and config in any repository. No hook is run, and of
the programs that config names, only those that were there when the run was admitted.
"""

import copy
import os
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from rlm.session.threads import offload
from rlm_kernel.host.process import kernel_environment
from rlm_namespace.errors import RLMError, UsageError

PROGRAMS = (
    r"^(filter\..+|hook\..+\.event|merge\..+\.driver"
    r"|branch\..+\.mergeoptions|remote\..+\.promisor)$"
)
"""The keys of config by which git may come to run another program."""
REDIRECTS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
"""Set by a hook or an alias that called us, they would aim every command at the user's checkout."""

_SETTINGS = {
    # Nothing else is started.
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "",  # Older versions would take `false` for a program.
    "commit.gpgSign": "false",
    "merge.verifySignatures": "false",
    "submodule.recurse": "false",
    "maintenance.auto": "false",
    "gc.auto": "0",
    # No change is overlooked or refused.
    "core.ignoreStat": "false",
    "core.safecrlf": "false",
    "index.skipHash": "false",  # With a split index, git loses entries.
    "rerere.enabled": "false",
    # Text is as we read and write it.
    "color.ui": "false",
    "color.grep": "false",
    "core.quotePath": "false",
    "grep.column": "false",
    "grep.lineNumber": "false",
    "i18n.commitEncoding": "UTF-8",
}
_VARIABLES = {
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_LITERAL_PATHSPECS": "1",
    "GIT_GLOB_PATHSPECS": "0",
    "GIT_ICASE_PATHSPECS": "0",
    "LANGUAGE": "en",  # Some messages are parsed, and all are shown among our own.
}
_MAY_RUN_PROGRAMS = (
    *("status", "diff-files", "update-index", "write-tree"),  # They read files,
    *("reset", "checkout", "checkout-index", "cherry-pick", "merge"),  # write them,
    *("update-ref", "symbolic-ref", "worktree"),  # or move a reference, which is a hook's event.
)
_PLAIN_MERGE = "git merge-file %A %O %B"


class GitError(RLMError):
    """A git command failed."""

    def __init__(self, command: str, said: str) -> None:
        super().__init__(command, said)
        self.command, self.said = command, said

    def __str__(self) -> str:
        return f"git {self.command} failed: {self.said}"


class Runner:
    """Each method takes `ok`, a further good exit code."""

    def __init__(self, folder: Path, trusted: Mapping[str, str] | None = None) -> None:
        """`trusted` are the programs of an `Origin`. With none, the config is taken as it is."""
        self.folder = folder
        self.settings = dict(_SETTINGS)
        self._trusted = trusted
        hidden = (*REDIRECTS, "GIT_CONFIG")  # It would show `git config` another file.
        inherited = {k: v for k, v in kernel_environment(()).items() if k not in hidden}
        self._variables = inherited | _VARIABLES

    def at(self, folder: Path, git_dir: Path | None = None) -> Self:
        """For another checkout. Were its `.git` deleted, git would go up and find the user's."""
        other = self.given(GIT_DIR=git_dir or folder / ".git", GIT_WORK_TREE=folder)
        other.folder = folder
        return other

    def given(self, **variables: str | Path) -> Self:
        other = copy.copy(self)
        other._variables = self._variables | {k: str(v) for k, v in variables.items()}
        return other

    def configured(self, settings: Mapping[str, str]) -> Self:
        other = copy.copy(self)
        other.settings = self.settings | dict(settings)
        return other

    async def output(
        self, command: str, *arguments: str | Path, input: bytes = b"", ok: int = 0
    ) -> bytes:
        words: list[str | Path] = ["git", "-C", self.folder, command, *arguments]
        env = await self._environment(command)

        def run() -> subprocess.CompletedProcess[bytes]:
            # In a session of its own, git finishes even if we are killed, and leaves no lock.
            return subprocess.run(
                words, input=input, capture_output=True, env=env, start_new_session=True
            )

        try:
            done = await offload(run)
        except FileNotFoundError:
            raise UsageError("a goal needs git, which is not on PATH; install it") from None
        if done.returncode not in (0, ok):
            raise GitError(command, (done.stderr or done.stdout).decode(errors="replace").strip())
        return done.stdout

    async def text(
        self, command: str, *arguments: str | Path, input: bytes = b"", ok: int = 0
    ) -> str:
        output = await self.output(command, *arguments, input=input, ok=ok)
        return output.decode(errors="replace").removesuffix("\n")

    async def fields(self, command: str, *arguments: str, ok: int = 0) -> list[str]:
        """What a command lists under `-z`, as text to show or store."""
        return (await self.text(command, "-z", *arguments, ok=ok)).split("\0")[:-1]

    async def paths(
        self, command: str, *arguments: str, of: Iterable[str] = (), ok: int = 0
    ) -> list[str]:
        """As `fields`, but names that are not UTF-8 still lead to their files. `of` is input."""
        listed = b"".join(os.fsencode(name) + b"\0" for name in of)
        output = await self.output(command, "-z", *arguments, input=listed, ok=ok)
        return os.fsdecode(output).split("\0")[:-1]

    async def programs(self) -> dict[str, str]:
        return dict(map(setting, await self.fields("config", "--get-regexp", PROGRAMS, ok=1)))

    async def _environment(self, command: str) -> dict[str, str]:
        environment, settings = dict(self._variables), self.settings
        if self._trusted is not None:
            if not any(key.endswith(".promisor") for key in self._trusted):
                environment["GIT_ALLOW_PROTOCOL"] = "none"  # Only a partial clone fetches.
            if command in _MAY_RUN_PROGRAMS:
                settings = settings | _disarmed(await self.programs(), self._trusted)
        # Unlike `-c`, these can name a key that holds an equals sign.
        first = int(environment.get("GIT_CONFIG_COUNT") or 0)
        for number, (key, value) in enumerate(settings.items(), first):
            environment |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        return environment | {"GIT_CONFIG_COUNT": str(first + len(settings))}


def setting(entry: str) -> tuple[str, str]:
    """The key and value in an entry of `git config -z`. A key that stands alone is true."""
    key, has_value, value = entry.partition("\n")
    return key, value if has_value else "true"


def _disarmed(present: Mapping[str, str], trusted: Mapping[str, str]) -> dict[str, str]:
    """Since git 2.54, config can name hooks, which `core.hooksPath` does not stop."""
    harmless = {key: _PLAIN_MERGE if key.endswith(".driver") else "" for key in present}
    return harmless | {key: value for key, value in trusted.items() if not key.startswith("hook.")}
