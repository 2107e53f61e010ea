import pytest

from rlm_esr import Graph


@pytest.fixture
def graph():
    with Graph(session="s1") as opened:
        yield opened


@pytest.fixture
def distribution(project, monkeypatch):
    """Installs a module with an entry point, as pip would lay it out."""

    def install(group, name, source, target=""):
        site, module = project / f"site-{name}", f"{project.name}_{name}"
        (info := site / f"{module}-1.dist-info").mkdir(parents=True)
        (site / f"{module}.py").write_text(source)
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}{target}\n")
        monkeypatch.syspath_prepend(site)
        return module

    return install
