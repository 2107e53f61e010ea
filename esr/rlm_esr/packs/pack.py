"""A domain pack: calls its functions, and checks what they return."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rlm_esr import checks
from rlm_esr.records import ESRError, PackInfo, Validation
from rlm_namespace.errors import describe

_PLAN = ("entities", "relations", "artifacts", "constraints", "checks", "reference_baselines")
_REVIEW = (
    "evaluations",
    "constraints",
    "memory_refs",
    "gaps",
    "baseline_diffs",
    "review_findings",
    "remediation_items",
)
_IDS = ("entity_id", "id", "source", "target")


class Pack:
    def __init__(self, module: Any, source: str, cwd: Path) -> None:
        needed = "name", "version", "detect", "expand", "validate"
        if lacking := [name for name in needed if not hasattr(module, name)]:
            raise ESRError("invalid_value", f"it lacks {', '.join(lacking)}")
        self._module = module
        self._cwd = cwd
        self.info = PackInfo(
            name=checks.name("its name", module.name),
            version=str(module.version),
            description=str(getattr(module, "description", None) or ""),
            source=source,
        )

    def detect(self, prompt: str) -> float:
        if not 0 <= (score := checks.number("its score", self._call("detect", prompt))) <= 1:
            raise checks.invalid("its score", "between 0 and 1", score)
        return float(score)

    def expand(self, goal: str) -> dict[str, Any]:
        with checks.at(f"pack {self.info.name}"):
            plan = self._report("expand", goal, _PLAN)
            for part, check in _ITEM_CHECKS.items():
                for index, item in enumerate(plan[part]):
                    with checks.at(f"{part}[{index}]"):
                        plan[part][index] = _with_checked_ids(check(item))
        return plan

    def validate(self, context: str) -> Validation:
        with checks.at(f"pack {self.info.name}"):
            return Validation(**self._report("validate", context, _REVIEW))

    def _report(self, function: str, text: str, lists: tuple[str, ...]) -> dict[str, Any]:
        what = f"what {function} returns"
        found = checks.arguments(
            what, self._call(function, text), "", " ".join(["summary", *lists])
        )
        report = {key: checks.listed(key, found.get(key) or ()) for key in lists}
        return {"summary": str(found.get("summary") or ""), **checks.plain(what, report)}

    def _call(self, function: str, text: str) -> Any:
        try:
            return getattr(self._module, function)(text, self._cwd)
        except (Exception, SystemExit) as error:
            raise ESRError("invalid_value", f"{function} raised {describe(error)}") from error


def _with_checked_ids(item: Mapping[str, Any]) -> dict[str, Any]:
    return {key: checks.name(key, value) if key in _IDS else value for key, value in item.items()}


def _relation(item: Any) -> Mapping[str, Any]:
    spellings = {"from": "source", "to": "target"}  # As in pi-esr's packs and files.
    found = {spellings.get(key, key): value for key, value in checks.table("it", item).items()}
    return checks.arguments("it", found, "source target type")


_ITEM_CHECKS: dict[str, Callable[[Any], Mapping[str, Any]]] = {
    "entities": lambda one: checks.arguments(
        "it", one, "entity_id role", "label state confidence metrics"
    ),
    "relations": _relation,
    "artifacts": lambda one: checks.arguments("it", one, "id type sections", "version"),
    "constraints": lambda one: checks.arguments("it", one, "entity_id description"),
}


def renamed(plan: Mapping[str, Any], ids: Mapping[str, str]) -> dict[str, Any]:
    def one(item: Mapping[str, Any]) -> dict[str, Any]:
        return {k: ids.get(value, value) if k in _IDS else value for k, value in item.items()}

    return {**plan, **{part: list(map(one, plan[part])) for part in _ITEM_CHECKS}}
