import ast
from pathlib import Path

import rlm
from tests.surface import PINNED, surface


def test_every_public_name_loads_and_type_checkers_see_the_same_ones():
    tree = ast.parse(Path(rlm.__file__).read_text())
    declared = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)} - {None}
    assert {getattr(rlm, name).__name__ for name in rlm.__all__} == declared


def test_the_public_surface_is_the_pinned_one():
    pinned, now = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - now, "users may depend on these, so they must stay"
    assert not now - pinned, "to promise these for good, run `python -m tests.surface`"
