"""One session's workstream: its state, which `planning` and `running` move. Every call blocks."""

import re
from dataclasses import replace
from typing import IO, Any

from rlm.plan import checkpoint
from rlm.plan.grammar import Plan, digest
from rlm.plan.plan_files import PlanFiles, load
from rlm.plan.records import PlanError, Status
from rlm.plan.store import State, Store, is_leased
from rlm.session.reader import Reader
from rlm_namespace.errors import RLMError

_TO_BEGIN = "planning begins with /workstream plan, or after a turn that calls plan.start()"


class Workstream:
    def __init__(self, session: Reader) -> None:
        self.session = session
        self.store = Store(session)
        self.plan_files = PlanFiles(session)
        self.lease: IO[str] | None = None
        self.state = self.store.load()
        """Only the session's one writer changes it."""

    def become(self, state: State | None = None, **changes: Any) -> None:
        state = replace(state or self.state, **changes)
        self.store.save(state)
        self.state = state

    @property
    def phase(self) -> str:
        return "stopped" if self.state.stop else self.state.phase

    def require(self, action: str, *phases: str) -> None:
        if self.phase not in phases:
            cure = f"; {_TO_BEGIN}" if self.phase == "idle" else ""
            raise PlanError("wrong_phase", f"cannot {action} in the phase `{self.phase}`{cure}")

    @property
    def plan_id(self) -> str:
        if not self.state.snapshot.plan_id:
            cure = _TO_BEGIN if self.phase == "idle" else "have one written"
            raise PlanError("no_binding", f"this session has no plan; {cure}")
        return self.state.snapshot.plan_id

    def status(self) -> Status:
        state, ids = self.state, self.state.snapshot
        status = Status(session=state.session, phase=self.phase, plan_id=ids.plan_id)
        if state.phase == "planning":
            status = replace(status, fork=self.store.latest_fork(state))
        elif state.run_id:
            status = replace(status, run_id=state.run_id, batch_id=ids.batch_id)
        if state.stop:
            status = replace(status, code=state.stop, reason=self.store.note("reason"))
        elif state.phase == "running" and not is_leased(self.session.root, ids.plan_id):
            status = replace(status, phase="stopped", code="cancelled", reason="its process ended")
        try:
            return _counted(status, self.plan_files.read(ids.plan_id)) if ids.plan_id else status
        except RLMError as error:
            code = error.code if isinstance(error, PlanError) else "plan_missing"
            return status if status.code else replace(status, code=code, reason=str(error))

    def whole_text(self) -> str:
        """With a lone carriage return, a screen would show it all as one line."""
        found = load(self.plan_files.find(self.plan_id)).decode("utf-8-sig", errors="replace")
        return re.sub(r"\r(?!\n)", "\n", found)

    def reset(self) -> None:
        self.become(State.blank(self.session))
        checkpoint.drop(self.session)
        self.release()

    def release(self) -> None:
        if self.lease:
            self.lease.close()
        self.lease = None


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
