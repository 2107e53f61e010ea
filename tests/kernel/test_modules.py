"""No cell tests a project's old code."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support import run

CORE = (
    "LIMIT = 1\ndef twice(n):\n    return n + 2\n"
    "class Box:\n    def size(self):\n        return 'old'\ndef obsolete(): pass\n"
)
MENDED = CORE.replace("+ 2", "* 2").replace("= 1", "= 7").replace("'old'", "'new'")


@pytest.fixture
def core(project):
    (project / "pkg").mkdir()
    (project / "pkg/__init__.py").write_text("from .core import LIMIT, twice\n")
    (project / "pkg/core.py").write_text(CORE)
    return project / "pkg/core.py"


def test_the_next_cell_gets_the_new_code_however_it_holds_it(session, resume, core):
    run(session, "import pkg\nfrom pkg.core import Box, LIMIT as most, twice")
    run(session, "box, held, mine = Box(), [twice], 1")
    before = core.stat()
    core.write_text(MENDED)
    os.utime(core, ns=(before.st_atime_ns, before.st_mtime_ns + 1))  # Within the same second.
    result = session.execute(
        "pkg.twice(5), twice(5), held[0](5), box.size(), pkg.LIMIT, most, mine"
    )
    assert result.result == "(10, 10, 10, 'new', 7, 7, 1)"
    assert result.notices == ["Reloaded after an edit: pkg.core, pkg."]
    assert session.execute("1").notices == []
    assert (
        run(resume(session), "isinstance(box, pkg.core.Box), twice is pkg.twice") == "(True, True)"
    )


def test_a_cell_that_edits_and_then_tries_gets_it_too(session, core):
    run(session, "from pkg import *\nsh('python -c \"import pkg\"')")
    cell = "tools.edit('pkg/core.py', 'n + 2', 'n * 2')\nprint(twice(5))\n"
    tried = session.execute(cell + "sh('python -c \"import pkg; print(pkg.twice(5))\"')")
    assert tried.text.startswith("10\n10\n")


def test_a_definition_that_was_removed_is_gone(session, core):
    run(session, "import pkg")
    core.write_text(CORE.replace("def obsolete(): pass\n", ""))
    assert run(session, "hasattr(pkg.core, 'obsolete')") == "False"


def test_a_module_that_no_longer_loads_is_named_until_it_is_mended(session, core):
    run(session, "import pkg")
    core.write_text(MENDED + "1 / 0\n")
    for _ in range(2):
        result = session.execute("pkg.twice(5), pkg.core.LIMIT")
        assert result.result == "(7, 1)" and "fails to load (ZeroDivisionError" in result.text
        assert "Reloaded" not in result.text
    core.write_text(MENDED)
    assert run(session, "pkg.twice(5)") == "10"


def test_a_compiled_module_is_said_to_be_stale(session, project):
    import xxhash._xxhash as compiled

    copy = Path(shutil.copy(compiled.__file__, project))
    run(session, "import _xxhash")
    os.utime(copy, ns=(1, 1))
    assert (
        "compiled module _xxhash has changed, and cannot be reloaded" in session.execute("1").text
    )


def test_an_enums_members_outlast_a_reload(session, project):
    source = "import enum\nclass C(enum.Enum):\n  A = 1\n  def n(self): return 1\nFIRST: C = C.A\n"
    (project / "en.py").write_text(source)
    run(session, "import en; held = [en.C.A]", "tools.edit('en.py', 'return 1', 'return 2')")
    assert run(session, "held[0] is en.C.A is en.FIRST, held[0].n()") == "(True, 2)"
    run(session, "tools.edit('en.py', 'A = 1', 'A = 5')")
    assert "The members of C have changed" in session.execute("en.C.A.value").text
