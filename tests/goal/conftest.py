import os

import pytest

from tests.goal.harness import Bench, commit, git


@pytest.fixture(autouse=True)
def no_git_config(monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


@pytest.fixture
def repo(project, no_git_config):
    git("init", "-q", "-b", "main", "--template=")
    commit(project, {"shared.txt": "one\n"})
    return project


@pytest.fixture
def bench(repo):
    made = Bench(repo)
    yield made
    made.store.close()
    made.graph.close()
