"""Keeps an rlm session in step with one pi session, and answers the extension's calls."""

import dataclasses
import os
from pathlib import Path

import anyio

from rlm.agent.replies import BadCall, Call
from rlm.api.asynchronous import AsyncSession
from rlm.api.core import Core, core_of
from rlm.api.options import Options
from rlm.api.systems.plan.stage import unrestored
from rlm.hosts import commands, text, tool, views
from rlm.hosts.commands.table import Tabs
from rlm.hosts.pi import workstream
from rlm.hosts.pi.compaction import Compaction
from rlm.hosts.pi.mirror import Mirror
from rlm.hosts.pi.models import Json, PiModels, content
from rlm.hosts.pi.peer import Handler, Peer
from rlm.hosts.pi.spending import Spending
from rlm.session import upkeep
from rlm.session.root import StateRoot
from rlm.session.threads import offload
from rlm.settings import Settings, load_settings
from rlm.wording import spend
from rlm_kernel.results import CellResult
from rlm_namespace.errors import UsageError
from rlm_namespace.masking import mask, replacements
from rlm_subagents import frames
from rlm_subagents.allowance import granted

# pi has these commands itself, and the session follows them.
_PIS_OWN = ("fork", "model", "compact")
_MAX_FRAMES = 12
_WIDEST = 200


class _Host:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._models = PiModels(peer)
        self._desk: commands.Desk | None = None
        self._mirror: Mirror
        self.compaction: Compaction
        self._spending: Spending
        self.stage: workstream.PiStage
        self._syncing = anyio.Lock()

    @property
    def _session(self) -> AsyncSession:
        assert self._desk, "the extension calls `start` first"
        return self._desk.session

    @property
    def _core(self) -> Core:
        return core_of(self._session)

    async def start(self, id: str, mark: Json | None, handoff: Json | None, ui: bool) -> Json:
        """`mark` is the last session and cell that pi's conversation has seen."""
        cwd, name = Path.cwd(), f"pi-{id}"
        root = StateRoot.locate(None, cwd)
        options = Options(
            cwd, _settings(root, cwd), (), trust=False, lender=self._models, in_host=True
        )
        warning = ""
        if handoff:
            await offload(workstream.fork, root, name, handoff)
        elif mark and not root.has(name):
            try:
                async with AsyncSession.open(mark["session"], read_only=True) as origin:
                    await core_of(origin).copy(name, mark["cell"])
            except UsageError as error:
                warning = f"The kernel starts with no variables: {error}"
        core = await Core.start(root, name, options, create=True)
        session = AsyncSession(core)
        self._desk = commands.Desk(session, self, without=_PIS_OWN)
        self._spending = Spending(core.live, self._models, self.confirm)
        prompt, _ = await core.live.prompt.first("tools")
        self._mirror = await offload(Mirror, core.live.store, prompt)
        self.compaction = Compaction(core.live, self._mirror, self._peer)
        self.stage = workstream.PiStage(session, self._mirror, self._peer, ui)
        return {
            "prompt": prompt,
            "commands": {n: c.summary for n, c in commands.COMMANDS.items() if n not in _PIS_OWN},
            "warning": unrestored(session) if handoff else warning,
        }

    async def sync(
        self, model: str | None, rates: dict[str, Json], after: str | None, entries: list[Json]
    ) -> None:
        """What pi has now. The extension says it before each other call, and after each turn."""
        self._models.update(model, rates)
        async with self._syncing:
            await offload(self._mirror.follow, after, entries)
            await self._spending.follow(entries)

    async def briefing(self, task: str | None) -> list[str]:
        if task is not None:
            self._spending.begin_task()
        return list(map(mask, await self.compaction.briefing(task)))

    async def context(self) -> Json:
        """What pi's next request holds, and how long its reply may be."""
        with granted(self._spending.allowance):
            view = await self.compaction.context()
        return view | {"longest": await self._spending.reserve(), "secrets": replacements()}

    async def confirm(self, question: str) -> bool:
        return bool(await self._peer.call("confirm", question=question))

    async def browse(self, tabs: Tabs) -> bool:
        return False

    async def execute(self, arguments: str) -> Json:
        try:
            code, timeout = Call("", "execute", arguments).parse()
        except BadCall as error:
            raise UsageError(str(error)) from None
        session, tail = self._session, ""
        earlier = {frame["id"] for frame in self._core.tree.member.children()}

        async def report(output: str, progress: str) -> None:
            nonlocal tail
            tail = (tail + output)[-4000:]
            details = await self._looks(code, [progress], earlier)
            self._peer.send(method="update", params={"content": content(tail), "details": details})

        with granted(self._spending.allowance):
            result = await tool.execute(session, code, timeout, report)
        details = await self._looks(code, views.cell_facts(code, result), earlier) | {
            "status": result.status,
            "why": text.one_line(_why(result), _WIDEST),
            "mark": {"session": session.name, "cell": result.cell},
        }
        images = [(image.mime_type, image.data) for image in result.images]
        failed = result.status != "ok"
        return {"content": content(result.text, images), "details": details, "isError": failed}

    async def _looks(self, code: str, facts: list[str], earlier: set[str]) -> Json:
        """How the cell is drawn. pi stores it with the result, so that it shows after a resume."""
        store, rows = self._core.store, []
        if any(frame["id"] not in earlier for frame in self._core.tree.member.children()):
            found = await offload(frames.descendants, store.folder.parent, store.name)
            rows = list(views.tree([f for f in found if f.id not in earlier], store.name))
        children = [
            f"{branch}{text.one_line(f.name, 30)}  {f.status} · {spend(f.usage)}"
            for branch, f in rows[:_MAX_FRAMES]
        ]
        if more := len(rows) - len(children):
            children.append(f"and {more} more; see /stack")
        return {
            "line": text.telling_line(code, _WIDEST),
            "facts": " · ".join(filter(None, facts)),
            "children": children,
        }

    async def interrupt(self) -> None:
        self._session.interrupt()
        self.compaction.interrupt()
        await self._spending.stop_task()

    async def command(self, line: str, width: int | None, idle: bool) -> Json:
        command, arguments = commands.find(line)
        if command.changes_session and not idle:
            raise UsageError(f"/{command.name} must wait for the turn to end; Esc ends it")
        assert self._desk
        self._desk.width, self.stage.idle = width, idle
        said = await command(self._desk, arguments)
        mark = {"session": self._session.name, "cell": self._core.store.field("cell")}
        return {"text": said, "mark": mark if command.changes_session else None}

    async def follow(self, mark: Json | None) -> None:
        """pi has moved to another point in its conversation."""
        cell = mark["cell"] if mark else 0
        if cell != await self._core.look(lambda store: store.field("cell")):
            await self._session.rewind(cell)

    async def close(self) -> None:
        if self._desk and not self._core.closed:
            store = self._core.store
            used = store.cells.highest or store.transcript.head or store.history.names()
            await self._spending.settle(None)
            await self._session.close()
            if not used:
                upkeep.remove(store.root, store.name)


def _settings(root: StateRoot, cwd: Path) -> Settings:
    depth = os.environ.get("PI_RLM_MAX_DEPTH", "").strip()
    if depth and not depth.isdecimal():
        raise UsageError(f"PI_RLM_MAX_DEPTH should be a whole number, not {depth!r}")
    model = os.environ.get("PI_RLM_SUBAGENT_MODEL", "").strip()
    given = {"max_depth": depth or None, "subagent_model": model or None}
    # The model is pi's, which a cluster's workers could not reach.
    return dataclasses.replace(
        load_settings(root.path, given, trust=False, cwd=cwd), model=None, cluster=None
    )


def _why(result: CellResult) -> str:
    if result.status == "error" and result.error:
        return f"{result.error.type}: {result.error.message}"
    return "" if result.status == "ok" else result.status


async def serve() -> None:
    peer = Peer()
    host = _Host(peer)
    handlers: dict[str, Handler] = {
        "start": host.start,
        "sync": host.sync,
        "briefing": host.briefing,
        "context": host.context,
        "compact": lambda **params: host.compaction.compact(**params),
        "execute": host.execute,
        "interrupt": host.interrupt,
        "command": host.command,
        "follow": host.follow,
        "plan_brief": lambda: host.stage.brief(),
        "plan_is_due": lambda: host.stage.is_due(),
        "plan_settled": lambda failure: host.stage.settled(failure),
    }
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tool.close_on_signal, host.close)
        try:
            await peer.listen(handlers, tasks)
        finally:
            await tool.close_or_say_why(host.close)
        tasks.cancel_scope.cancel()
