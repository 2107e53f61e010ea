"""Cases that break other persistent kernels. Each stands for a whole kind."""

import json
from pathlib import Path

import pytest

CASES = json.loads((Path(__file__).parents[1] / "data/cell-cases.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case, session, resume):
    if "torch" in case.get("needs", ()):
        pytest.importorskip("torch")
    for code in case["before"]:
        session.execute(code)
    if case["kind"] == "resume":
        session = resume(session)
    for code in case["after"]:
        result = session.execute(code)
    is_named = "or_named" in case and any(case["or_named"] in one for one in result.notices)
    assert is_named or result.stdout.strip() == case["expect"], result.text
