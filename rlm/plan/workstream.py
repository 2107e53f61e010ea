"""One session's workstream: its phases, and the checks between them. Every call blocks."""

import contextlib
import os
import re
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import PurePath
from typing import IO, Any, NamedTuple

from rlm.plan import checkpoint, grammar
from rlm.plan.grammar import Plan, Section, digest
from rlm.plan.records import Batch, PlanError, PlanInfo, Status
from rlm.plan.shelf import Shelf, Snapshot, id_of, load
from rlm.plan.store import State, Store, is_leased, take_lease
from rlm.session.reader import Reader
from rlm.session.root import StateRoot
from rlm.session.transcript import Message
from rlm_kernel.toolbox import text
from rlm_namespace.errors import RLMError

_TO_BEGIN = "planning begins with /workstream plan, or after a turn that calls plan.start()"
_CHECKS = ("plan_changed", "plan_missing", "plan_duplicated", "session_changed")
_CITATION = '\n\n[The raw work of this batch: memory.raw("{}:{}")]'


@cache
def instructions(name: str) -> str:
    return files(__package__).joinpath(f"{name}.md").read_text(encoding="utf-8").strip()


def opening_of(batch: Batch) -> str:
    return f"{instructions('batch')}\n\n{batch.preamble}\n\n{batch.text}"


class Approval(NamedTuple):
    """What a planning session hands to its fork."""

    origin: str
    snapshot: Snapshot


def fork(root: StateRoot, approval: Approval, name: str) -> None:
    """Make a session from the checkpoint, with a run that is about to send its first batch."""
    if not root.has(approval.origin):
        raise PlanError("session_changed", f"the planning session {approval.origin} is gone")
    with (
        contextlib.closing(Reader.read(root, approval.origin)) as origin,
        checkpoint.reopen(origin) as then,
    ):
        then.fork(name)
    with contextlib.closing(Reader.read(root, name)) as new:
        state = replace(State.blank(new), origin=approval.origin, snapshot=approval.snapshot)
        run_id, start = os.urandom(8).hex(), new.transcript.head
        Store(new).save(replace(state, phase="running", run_id=run_id, start=start))


class Workstream:
    def __init__(self, session: Reader) -> None:
        self._session = session
        self._store = Store(session)
        self._shelf = Shelf(session)
        self.lease: IO[str] | None = None
        self.state = self._store.load()
        """Only the session's one writer changes it."""

    def _become(self, state: State | None = None, **changes: Any) -> None:
        state = replace(state or self.state, **changes)
        self._store.save(state)
        self.state = state

    @property
    def phase(self) -> str:
        return "stopped" if self.state.stop else self.state.phase

    def require(self, action: str, *phases: str) -> None:
        if self.phase not in phases:
            cure = f"; {_TO_BEGIN}" * (self.phase == "idle")
            raise PlanError("wrong_phase", f"cannot {action} in the phase `{self.phase}`{cure}")

    @property
    def _plan_id(self) -> str:
        if not self.state.snapshot.plan_id:
            cure = _TO_BEGIN if self.phase == "idle" else "have one written"
            raise PlanError("no_binding", f"this session has no plan; {cure}")
        return self.state.snapshot.plan_id

    def status(self) -> Status:
        state, ids = self.state, self.state.snapshot
        status = Status(session=state.session, phase=self.phase, plan_id=ids.plan_id)
        if state.phase == "planning":
            status = replace(status, fork=self._store.latest_fork(state))
        elif state.run_id:
            status = replace(status, run_id=state.run_id, batch_id=ids.batch_id)
        if state.stop:
            status = replace(status, code=state.stop, reason=self._store.note("reason"))
        elif state.phase == "running" and not is_leased(self._session.root, ids.plan_id):
            status = replace(status, phase="stopped", code="cancelled", reason="its process ended")
        try:
            return _counted(status, self._shelf.read(ids.plan_id)) if ids.plan_id else status
        except RLMError as error:
            code = error.code if isinstance(error, PlanError) else "plan_missing"
            return status if status.code else replace(status, code=code, reason=str(error))

    def whole_text(self) -> str:
        """With a lone carriage return, a screen would show it all as one line."""
        found = load(self._shelf.find(self._plan_id)).decode("utf-8-sig", errors="replace")
        return re.sub(r"\r(?!\n)", "\n", found)

    def reset(self) -> None:
        self._become(State.blank(self._session))
        checkpoint.drop(self._session)
        self.release()

    def release(self) -> None:
        if self.lease:
            self.lease.close()
        self.lease = None

    # Planning

    def start(self) -> None:
        """Call it only when the session is idle, and saved."""
        self.require("begin planning", "idle", "planning", "complete")
        if self.phase != "planning":
            checkpoint.take(self._session)
            head = self._session.transcript.head
            self._become(State.blank(self._session), phase="planning", start=head)

    def read(self) -> str:
        self.require("read the plan", "planning")
        return self.whole_text()

    def write(self, data: bytes, *, over: str = "") -> PlanInfo:
        self.require("write the plan", "planning")
        plan = grammar.parse(data)
        plan_id, bound = id_of(plan.filename), bool(self.state.title_hash)
        if bound:
            self._check_identity(plan)
        with take_lease(self._session.root, plan_id):
            path = self._shelf.put(plan, bound=bound, over=over)
        self._become(title_hash=digest(plan.title), snapshot=Snapshot(plan_id))
        counts = len(plan.sections), len(plan.boxes)
        return PlanInfo(plan_id, plan.title, str(path), digest(data), *counts)

    def edit(self, old: str, new: str) -> PlanInfo:
        self.require("edit the plan", "planning")
        before = load(path := self._shelf.find(self._plan_id))
        try:
            after = text.replace_once(before.decode(errors="surrogateescape"), old, new, path)
        except ValueError as error:
            raise PlanError("invalid_plan", str(error)) from None
        return self.write(after.encode(errors="surrogatepass"), over=digest(before))

    def _check_identity(self, plan: Plan) -> None:
        if digest(plan.title) != self.state.title_hash:
            raise PlanError(
                "identity_changed",
                f"the title cannot change to {plan.title!r}; keep it, or reset the workstream",
            )

    def claims(self, path: PurePath, data: bytes | None, exists: bool) -> bool:
        """Whether an ordinary write, or an edit with no `data`, is really one of the plan.

        A cell chose the path, perhaps from a sandbox, so it is only compared.
        """
        shelved = path.parent == self._shelf.resolved
        ours = shelved and id_of(path.name) == self.state.snapshot.plan_id
        if self.state.executing and ours:
            raise PlanError("wrong_phase", "the plan cannot be written while it runs")
        if self.phase != "planning" or data is None:
            return ours and self.phase == "planning"
        plan, problems = grammar.examine(data)
        if shelved or path.parent.parts[-2:] == (".pi", "tasks") or not problems:
            return True
        # A README that gains a checklist is no attempt at a plan.
        has_boxes = plan.boxes or any(problem.code == "preamble_task" for problem in problems)
        return bool(has_boxes) and not exists

    def approve(self) -> Approval | None:
        """`None` if no batch is left."""
        self.require("start a run", "planning")
        with checkpoint.reopen(self._session), take_lease(self._session.root, self._plan_id):
            plan = self._shelf.read(self._plan_id)
        self._check_identity(plan)
        snapshot = Snapshot.of(self._plan_id, plan)
        return Approval(self.state.session, snapshot) if plan.pending else None

    # Running

    def resume(self) -> None:
        self.lease = self.lease or take_lease(self._session.root, self._plan_id)
        if self.state.stop:
            # An answer that gave up must not pass for one that finished the batch.
            unfinished = self.state.phase == "running" and self.state.stop not in _CHECKS
            last = self._session.transcript.head if unfinished else self.state.last
            self._become(stop="", last=last)

    def stop(self, code: str, reason: str) -> None:
        self._store.write_note("reason", reason)
        self._become(stop=code)

    def fail(self, code: str, reason: str) -> None:
        """The agent's turn did not finish the batch."""
        self.require("fail a batch", "running", "review", "stopped")
        if not (self.state.stop or self.state.intent):
            self._store.write_note("reason", reason)
            self._become(stop=code, phase="running")

    def current(self) -> Batch:
        """Raises unless the file is as it was approved."""
        plan, section = self._approved()
        return plan.batch(section)

    def heading(self) -> str:
        return self._approved()[1].name

    def _approved(self) -> tuple[Plan, Section]:
        plan = self._shelf.expect(self._plan_id, self.state.snapshot.revision)
        assert plan.pending
        return plan, plan.pending

    def next_message(self) -> str | None:
        """What to tell the agent, or `None` if it has finished the batch."""
        opening = opening_of(self.current())
        if not (work := self._work(opening)):
            return opening
        fresh = self.state.phase == "review" or work[-1].id > self.state.last
        return None if fresh and _is_answer(work[-1]) else instructions("resume")

    def begin_turn(self) -> None:
        if self.state.phase != "running":
            self._become(phase="running")

    def _work(self, opening: str) -> list[Message]:
        """The batch's messages, from its own to the latest."""
        transcript, start = self._session.transcript, self.state.start
        line = transcript.line()
        if start and start not in line:
            raise self._left_behind()
        since = list(transcript.along(line.within(start + 1, None)))
        found = (i for i, one in enumerate(since) if (one.role, one.text) == ("user", opening))
        return since[next(found, len(since)) :]

    def _left_behind(self) -> PlanError:
        return PlanError(
            "session_changed",
            "the conversation has left this batch's branch; go back to it, or else run the plan "
            f"again from {self.state.origin}",
        )

    # Review

    def begin_review(self) -> list[Message]:
        if not (work := self._work(opening_of(self.current()))):
            raise self._left_behind()
        if (range_hash := _hash(work)) != self.state.range_hash:
            self._store.write_note("summary", "")
        self._become(phase="review", first=work[0].id, last=work[-1].id, range_hash=range_hash)
        return work

    @property
    def summary(self) -> str:
        """The one that was approved for this range, if a check then stopped the run."""
        return self._store.note("summary")

    @property
    def cited_summary(self) -> str:
        return self.summary + _CITATION.format(self.state.first, self.state.last)

    def intend(self, summary: str) -> None:
        """Once this returns, the batch is finished, however often the process dies."""
        self._store.write_note("summary", summary)
        plan, section = self._approved()
        if _hash(self._work(opening_of(plan.batch(section)))) != self.state.range_hash:
            raise PlanError("session_changed", "the conversation changed during the review")
        self._become(intent=digest(plan.ticked(section)))

    def needs_branch(self) -> bool:
        """Whether the summary has yet to replace the raw work."""
        state, transcript = self.state, self._session.transcript
        self._shelf.expect(self._plan_id, state.snapshot.revision, state.intent)
        if state.first not in (line := transcript.line()):
            raise self._left_behind()
        summary, later = self.cited_summary, transcript.along(line.within(state.last + 1, None))
        return not any(message.text == summary for message in later)

    def branch(self) -> None:
        transcript = self._session.transcript
        with self._session.database.transaction():
            transcript.move_to(self.state.first)
            transcript.append("assistant", self.cited_summary, {"calls": [], "finish": "stop"})

    def advance(self) -> None:
        plan = self._shelf.tick(self._plan_id, self.state.snapshot.revision, self.state.intent)
        self._become(
            phase="running" if plan.pending else "complete",
            snapshot=Snapshot.of(self._plan_id, plan),
            start=self._session.transcript.head,
            first=0,
            last=0,
            range_hash="",
            intent="",
        )
        if not plan.pending:
            self.release()


def _counted(status: Status, plan: Plan) -> Status:
    ids = [digest(status.plan_id, section.key) for section in plan.sections]
    return replace(
        status,
        batch=ids.index(status.batch_id) + 1 if status.batch_id in ids else 0,
        batches=len(ids),
        batches_done=sum(section.done for section in plan.sections),
        tasks=len(plan.boxes),
        tasks_done=sum(box.task.done for box in plan.boxes),
    )


def _hash(work: list[Message]) -> str:
    return digest(*(repr((one.id, one.text, one.data.get("calls"))) for one in work))


def _is_answer(message: Message) -> bool:
    said = message.role == "assistant" and not message.data["calls"] and message.text.strip()
    return bool(message.data.get("answer") or (said and message.data["finish"] != "length"))
