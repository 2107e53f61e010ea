import ast
from pathlib import Path

import rlm


def test_every_public_name_loads_and_type_checkers_see_the_same_ones():
    tree = ast.parse(Path(rlm.__file__).read_text())
    declared = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)} - {None}
    assert {getattr(rlm, name).__name__ for name in rlm.__all__} == declared
