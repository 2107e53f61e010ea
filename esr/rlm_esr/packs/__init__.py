"""Domain packs: finds them afresh on every call, and checks what they return."""

import importlib
import importlib.util
import os
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rlm_esr import checks
from rlm_esr.records import ESRError, Record
from rlm_namespace.errors import describe

_BUILT_IN = ("agent_tool", "refactor", "software")
_PLAN = ("entities", "relations", "artifacts", "constraints", "checks", "reference_baselines")
_REVIEW = (
    *("evaluations", "constraints", "memory_refs", "gaps"),
    *("baseline_diffs", "review_findings", "remediation_items"),
)
_IDS = ("entity_id", "id", "source", "target")
Items = list[dict[str, Any]]


class PackInfo(Record):
    name: str
    version: str
    description: str
    source: str


class Match(PackInfo):
    score: float


class Expansion(Record):
    pack: str
    created: bool
    """False if the goal had been expanded before."""
    root: str | None
    ids: dict[str, str]
    """The pack's own ids, and what each is called in the graph."""
    summary: str
    entities: Items
    relations: Items
    artifacts: Items
    constraints: Items
    checks: list[Any]
    reference_baselines: Items


class Validation(Record):
    summary: str
    gaps: list[str]
    evaluations: Items
    constraints: Items
    memory_refs: Items
    baseline_diffs: Items
    review_findings: Items
    remediation_items: Items


class Pack:
    def __init__(self, module: Any, source: str, cwd: Path) -> None:
        needed = "name", "version", "detect", "expand", "validate"
        if lacking := [name for name in needed if not hasattr(module, name)]:
            raise ESRError("invalid_value", f"it lacks {', '.join(lacking)}")
        self._module, self._cwd = module, cwd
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
                        plan[part][index] = item = dict(check(item))
                        for key in item.keys() & _IDS:
                            checks.name(key, item[key])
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


def discover(cwd: Path | None = None, *, distrust_cwd: bool = False) -> list[Pack]:
    """By name. Of two with the same name, the one that is found first stays."""
    cwd, found = cwd or Path.cwd(), dict[str, Pack]()
    for source, load in _candidates(cwd, distrust_cwd):
        try:
            pack = Pack(load(), source, cwd)
        except (Exception, SystemExit) as error:
            _report_broken(source, describe(error))
        else:
            found.setdefault(pack.info.name, pack)
    return [found[name] for name in sorted(found)]


def named(name: str) -> Pack:
    found = {pack.info.name: pack for pack in discover()}
    if checks.text("pack_name", name) not in found:
        raise ESRError("not_found", f"there is no pack {name!r}. There are: {', '.join(found)}.")
    return found[name]


def best(prompt: str, among: list[Pack]) -> tuple[Pack, float]:
    scores = []
    for pack in among:
        try:
            scores.append((pack, pack.detect(prompt)))
        except ESRError as error:
            _report_broken(pack.info.source, str(error))
    if not scores:
        raise ESRError("not_found", "every pack is broken")
    return max(scores, key=lambda scored: scored[1])


def _report_broken(source: str, why: str) -> None:
    # `warn` would say it only the first time.
    warnings.warn_explicit(f"skipped the pack at {source}: {why}", UserWarning, "esr", 0)


def places() -> list[Path]:
    """Where the user's packs are: ESR_PACKS_PATH, and last the folder beside their config."""
    import platformdirs

    config = os.environ.get("RLM_CONFIG_DIR") or platformdirs.user_config_dir("rlm")
    listed = [entry.strip() for entry in os.environ.get("ESR_PACKS_PATH", "").split(":")]
    return [*(Path(os.path.expanduser(entry)) for entry in listed if entry), Path(config, "packs")]


def _candidates(cwd: Path, distrust_cwd: bool) -> Iterator[tuple[str, Callable[[], Any]]]:
    from importlib.metadata import entry_points

    *listed, own = (cwd / place for place in places())
    for place in (place for place in listed if not place.exists()):
        _report_broken(str(place), "ESR_PACKS_PATH names nothing there")
    for file in (file for place in (*listed, own) for file in _files(place)):
        if distrust_cwd and any(step.resolve() == cwd.resolve() for step in _steps_to(file)):
            _report_broken(str(file), "a sandboxed cell could have written it")
        else:
            yield str(file), partial(_load, file)
    for point in sorted(entry_points(group="rlm.packs"), key=lambda point: point.name):
        yield f"entry point {point.name}", point.load
    for name in _BUILT_IN:
        yield "built in", partial(importlib.import_module, f"{__name__}.{name}")


def _steps_to(file: Path) -> list[Path]:
    """The folders that lead to it, as written and with links followed."""
    return [*Path(os.path.normpath(file)).parents, *file.resolve().parents]


def _files(place: Path) -> list[Path]:
    """`place` is a pack, or a folder of them. A pack is a module or a package."""
    package = place / "__init__.py"
    if place.is_file() or (package.is_file() and package.stat().st_size):
        return [place if place.is_file() else package]
    modules = [*place.glob("[!._]*.py"), *place.glob("[!._]*/__init__.py")]
    return sorted(modules)


def _load(file: Path) -> Any:
    name = f"_rlm_pack_{zlib.crc32(os.fsencode(file.absolute())):08x}"
    for stale in [loaded for loaded in sys.modules if loaded.startswith(name)]:
        del sys.modules[stale]
    if not (spec := importlib.util.spec_from_file_location(name, file)):
        raise ESRError("invalid_value", "it is not a .py file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    # Cached bytecode would miss an edit that is made within the same second.
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module
