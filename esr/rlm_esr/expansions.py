"""Puts a pack's plan into the graph, once for each goal."""

import itertools
from collections.abc import Mapping
from typing import Any

from rlm_esr import packs
from rlm_esr.engine import Engine, constrain
from rlm_esr.store import Store


def expand(
    graph: Engine, store: Store, pack: str, goal: str, plan: Mapping[str, Any]
) -> dict[str, Any]:
    """Under ids that nothing else holds. Call it in a transaction."""
    own = [one["entity_id"] for one in plan["entities"]] + [a["id"] for a in plan["artifacts"]]
    suffix = store.value("SELECT suffix FROM expansions WHERE pack = ? AND goal = ?", pack, goal)
    created = False
    if suffix is None:
        suffix, created = _suffix_for(store, goal, own)
    ids = {id: id + suffix for id in own}
    root = next(iter(ids.values()), None)
    if created:
        _apply(graph, packs.renamed(plan, ids))
        store.insert("expansions", {"pack": pack, "goal": goal, "root": root, "suffix": suffix})
    return {"created": created, "root": root, "ids": ids}


def _suffix_for(store: Store, goal: str, ids: list[str]) -> tuple[str, bool]:
    """Also whether it is new. An imported graph has the goal only as its root's label."""
    for suffix in itertools.chain([""], (f"-{n}" for n in itertools.count(2))):
        holders = [store.find(id + suffix) for id in ids]
        if not any(holders) or (all(holders) and holders[0] and holders[0].label == goal):
            break
    return suffix, not any(holders)


def _apply(graph: Engine, plan: Mapping[str, Any]) -> None:
    for entity in plan["entities"]:
        graph.create_entity(**entity)
    for artifact in plan["artifacts"]:
        graph.update_artifact(**artifact)
    for relation in plan["relations"]:
        graph.link_relation(**relation)
    for constraint in plan["constraints"]:
        constrain(graph, constraint["entity_id"], constraint["description"])
