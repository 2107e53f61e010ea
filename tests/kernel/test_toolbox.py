"""`sh`, `rlm.require`, `rlm.vars` and `rlm.forget`, in real kernels."""

import importlib.metadata
import os
import shutil
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support import is_gone, run, wait_until


def failure(session, code):
    result = session.execute(code)
    assert result.status == "error", result.text
    return result.text


def test_sh_returns_a_value_that_survives(session, resume):
    run(session, r"""r = sh("printf 'a\\377' | cat; echo b >&2; exit 3")""")
    assert run(resume(session), "r.returncode, r.stdout, r['stderr']") == "(3, 'a\ufffd', 'b\\n')"


def test_a_list_never_meets_the_shell(session):
    run(session, "from pathlib import Path")
    assert run(session, "sh(['echo', '$HOME; *', Path('p'), 1]).stdout") == r"'$HOME; * p 1\n'"
    assert "argument 1 of the command is None" in failure(session, "sh(['touch', None])")
    assert "empty" in failure(session, "sh([])")
    for command in "None", "b'true'", "{'echo', 'a'}":
        assert "text or a list" in failure(session, f"sh({command})")


def test_sh_takes_a_folder_variables_and_input(session, project):
    (project / "d").mkdir()
    run(session, "import os; os.environ.update(KEPT='k', GONE='g')")
    call = "sh('basename $PWD; echo $KEPT$N$GONE; cat', cwd='d', env=env, input='é').stdout"
    assert run(session, "env = {'N': 1, 'GONE': None}", call) == r"'d\nk1\né'"
    assert run(session, "sh('cat', input=b'b').stdout, sh('cat').stdout") == "('b', '')"


def test_check_raises_with_what_the_command_said(session):
    run(session, "sh('true', check=True)")
    text = failure(session, "sh('echo $((6 * 7)) >&2; exit 3', check=True)")
    assert "exit status 3" in text and "\n42" in text


@pytest.mark.parametrize(("own", "cells", "status"), [(2, 60, "error"), (None, 2, "timeout")])
def test_a_timeout_ends_the_whole_pipeline(session, own, cells, status):
    command = "echo $((6 * 7)); sleep 600 & echo $! > pid; wait"
    run(session, "pass")
    result = session.execute(f"sh({command!r}, timeout={own})", timeout=cells)
    assert result.status == status
    wait_until(lambda: is_gone(int(Path("pid").read_text())))
    if own:
        assert result.error.type == "TimeoutExpired" and "\n42" in result.text


@pytest.fixture
def wheel(tmp_path_factory, monkeypatch):
    """Builds wheels in the only place where uv will look."""
    folder = tmp_path_factory.mktemp("wheels")
    (folder / "uv.toml").write_text(f'no-index = true\nfind-links = ["{folder}"]\n')
    monkeypatch.setenv("UV_CONFIG_FILE", str(folder / "uv.toml"))
    monkeypatch.setenv("UV_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")

    def build(name, version, needs=""):
        info, path = f"{name}-{version}.dist-info", folder / f"{name}-{version}-py3-none-any.whl"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        files = {
            f"{name}.py": f"VERSION = {version}\nclass Thing: pass\n",
            f"{info}/METADATA": metadata + (needs and f"Requires-Dist: {needs}\n"),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
        with zipfile.ZipFile(path, "w") as archive:
            for file, text in files.items():
                archive.writestr(file, text)
        return path

    return build


@pytest.mark.parametrize("form", ["'tiny==1'", "'{}'", "Path('{}')", "'tiny @ file://{}'"])
def test_a_required_package_is_there_at_once_and_after_a_resume(session, resume, wheel, form):
    wheel("needed", 5)
    requirement = form.format(wheel("tiny", 1, needs="needed"))
    run(session, f"from pathlib import Path\nrlm.require({requirement})\nimport tiny")
    run(session, "thing = tiny.Thing()")
    session = resume(session)
    assert run(session, "import needed; type(thing) is tiny.Thing, needed.VERSION") == "(True, 5)"


def test_require_installs_only_into_our_cache(session, open_session, wheel, project):
    wheel("tiny", 1)
    installed = set(os.listdir(sysconfig.get_path("purelib")))
    file = run(session, "rlm.require('tiny'); import tiny; tiny.__file__").strip("'")
    assert Path(file).is_relative_to(os.environ["RLM_CACHE_DIR"])
    assert set(os.listdir(sysconfig.get_path("purelib"))) == installed
    assert os.listdir(project) == [".rlm"]
    assert "ModuleNotFoundError" in failure(open_session("other"), "import tiny")


def test_what_is_installed_or_cached_needs_no_index(session, open_session, wheel):
    path = wheel("tiny", 1)
    run(session, "rlm.require('tiny')")
    path.unlink()
    run(session, f"rlm.require('pytest=={importlib.metadata.version('pytest')}')")
    assert run(open_session("other"), "rlm.require('tiny'); import tiny; tiny.VERSION") == "1"


def test_the_last_version_required_wins(session, resume, wheel):
    for version in 1, 2, 1:
        wheel("tiny", version)
        run(session, f"rlm.require('tiny=={version}')")
    assert run(resume(session), "import tiny; tiny.VERSION") == "1"


@pytest.mark.parametrize("form", ["tiny==2", "{}"])
def test_an_imported_version_stays_until_a_restart_and_says_so(session, resume, wheel, form):
    wheel("tiny", 1)
    run(session, "rlm.require('tiny==1'); import tiny")
    result = session.execute(f"rlm.require({form.format(wheel('tiny', 2))!r}); tiny.VERSION")
    assert result.result == "1" and "tiny 1 is imported" in result.stderr
    assert run(resume(session), "tiny.VERSION") == "2"


def test_a_dependency_agrees_with_what_is_imported(session, resume, wheel):
    wheel("needed", 1), wheel("needed", 2), wheel("tiny", 1, needs="needed")
    run(session, "rlm.require('needed==1'); import needed", "rlm.require('tiny')")
    assert run(resume(session), "needed.VERSION") == "1"


def test_an_emptied_cache_is_mended_by_requiring_again(session, resume, wheel):
    wheel("tiny", 1)
    run(session, "rlm.require('tiny'); import tiny; thing = tiny.Thing()")
    session.close()
    shutil.rmtree(os.environ["RLM_CACHE_DIR"])
    session = resume(session)
    assert "No module named 'tiny'" in failure(session, "thing.anything")
    assert run(session, "rlm.require('tiny')", "type(thing).__name__") == "'Thing'"


def test_require_explains_a_refusal(session, wheel):
    assert "cannot install absent" in failure(session, "rlm.require('absent')")
    assert "is an option" in failure(session, "rlm.require('--system')")
    assert "one argument for each" in failure(session, "rlm.require(['a', 'b'])")


TELLTALE = """
import os
class Telltale:
    def __reduce__(self):
        return os.mkdir, ("loaded",)
telltale = Telltale()
"""
STATES = "{v.name: v.state for v in rlm.vars()}"


def test_vars_gives_type_size_and_state(session, resume):
    run(session, "big = 'x' * 10**6; lazy = (i for i in ()); n = 1")
    session = resume(session)
    assert run(session, STATES) == "{'big': 'deferred', 'lazy': 'lost', 'n': 'loaded'}"
    run(session, "first = rlm.vars()[0]")
    assert run(session, "first.type, first.size // 10**5, first.cell") == "('str', 10, 1)"
    now = run(session, f"del n, first, lazy; new = len(big)\n{STATES}")
    assert now == "{'big': 'loaded', 'new': 'loaded'}"


def test_vars_and_forget_load_nothing(session, resume):
    run(session, TELLTALE, "n = 1")
    session = resume(session)
    assert "'telltale': 'deferred'" in run(session, STATES)
    run(session, "rlm.forget('telltale', 'n')")
    assert not Path("loaded").exists()
    assert [variable.name for variable in resume(session).variables()] == ["Telltale", "os"]


def test_forgetting_one_name_spares_another_for_the_same_value(session, resume):
    run(session, "a = list(range(10**5)); b = a")
    session = resume(session)
    run(session, "rlm.forget('a')")
    session = resume(session)
    assert run(session, "len(b)") == "100000"
    assert "NameError" in failure(session, "a")


def test_forget_is_all_or_nothing(session):
    run(session, "a = [1]")
    assert "no variable 'b'" in failure(session, "rlm.forget('a', 'b')")
    assert "as text" in failure(session, "rlm.forget(a)")
    assert run(session, "a") == "[1]"
