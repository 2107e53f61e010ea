"""A workstream, as text."""

from rlm.plan.records import Status


def described(status: Status) -> str:
    progress = (
        f"{status.batches_done} of {status.batches} batches, "
        f"{status.tasks_done} of {status.tasks} tasks"
    )
    rows = {
        "Phase": f"{status.phase}, at batch {status.batch}" if status.batch else status.phase,
        "Done": progress if status.batches else "",
        "Reason": f"{status.reason} ({status.code})" if status.code else "",
        "Plan": status.plan_id[:12] or ("none yet" if status.phase == "planning" else ""),
        "Fork": status.fork,
    }
    return "\n".join(f"{name:8}{value}" for name, value in rows.items() if value)
