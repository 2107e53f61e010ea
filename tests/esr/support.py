"""The recorded cases come from pi-esr 0.6.3; each file names its source."""

import contextlib
import json
import re
import sqlite3
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rlm.hosts.cli.menu import application
from rlm_esr import ESRError

DATA = Path(__file__).parents[1] / "data"
SAMPLE = DATA / "esr-state.sample.json"
ORACLE = json.loads((DATA / "esr-oracle.json").read_text())["cases"]
CONTEXTS = json.loads((DATA / "esr-context-cases.json").read_text())["cases"]
FILE = {"id": "f", "type": "code", "sections": [{"name": "body", "state": "stable"}]}
VERDICT = {"evaluator": "ci", "confidence": 0.9}


@contextlib.contextmanager
def refused(code, words=""):
    with pytest.raises(ESRError, match=re.escape(words) or None) as caught:
        yield
    assert caught.value.code == code


def printed(*words):
    return CliRunner().invoke(application(), list(map(str, words)), catch_exceptions=False).stdout


def exported(graph):
    graph.export_state("exported.json")
    return json.loads(Path("exported.json").read_text())


def check_against_oracle(case, outcomes, state):
    """`outcomes` has each step's result, or the code of its refusal."""
    for step, (code, result) in zip(case["steps"], outcomes, strict=True):
        expected = step.get("spec", step)
        assert code == expected.get("code"), (case["name"], step)
        if isinstance(result, list):
            result = {"task_ids": [task["task_id"] for task in result]}
        for key, value in expected.get("result", {}).items():
            assert result[key] == value, (case["name"], step)

    state = json.loads(re.sub(r'(constraint-[^"]+-)[0-9a-f]{8}"', r'\1*"', json.dumps(state)))
    facts = "entity_id", "role", "state", "confidence", "metrics"
    entities = sorted(state["entities"], key=lambda one: one["entity_id"])
    assert case.get("spec_final", case["final"]) == {
        "entities": [{key: one[key] for key in facts} for one in entities],
        "relations": sorted([r["from"], r["type"], r["to"]] for r in state["relations"]),
        "artifacts": sorted(state["artifacts"], key=lambda one: one["id"]),
        "memory_refs": sorted(
            [r["entity_id"], r["provider"], r["ref_id"]] for r in state["memory_refs"]
        ),
    }, case["name"]


def pi_memory(path, tags='["a", "session:old"]'):
    """Still open, so that its rows are in the log alone."""
    database = sqlite3.connect(path, isolation_level=None)
    database.executescript(f"""
        PRAGMA journal_mode = WAL;
        CREATE TABLE observations (
            id INTEGER PRIMARY KEY, entity_id, session_id, content, tags, fingerprint, created_at);
        CREATE TABLE journal (
            id INTEGER PRIMARY KEY, entity_id, transition, fingerprint, created_at);
        INSERT INTO observations VALUES (1, 't', 'old', 'same', '[]', NULL, '2025-03-01 10:00:00'),
            (2, 't', 'old', 'same', '[]', NULL, '2025-03-01 10:00:00'),
            (3, 't', NULL, 'größe', '{tags}', 'ab', '2025-03-02 10:00:00');
        INSERT INTO journal VALUES (1, 't', 'draft → active', 'ab', '2025-03-01 09:00:00');
    """)
    return contextlib.closing(database)
