"""A workstream, as text."""

from rlm.plan.records import Status


def described(status: Status) -> str:
    progress = (
        f"{status.batches_done} of {status.batches} batches, "
        f"{status.tasks_done} of {status.tasks} tasks"
    )
    rows = {
        "Phase": status.phase + f", at batch {status.batch}" * bool(status.batch),
        "Done": progress * bool(status.batches),
        "Reason": status.code and f"{status.reason} ({status.code})",
        "Plan": status.plan_id[:12] or "none yet" * (status.phase == "planning"),
        "Fork": status.fork,
    }
    return "\n".join(f"{name:8}{value}" for name, value in rows.items() if value)
