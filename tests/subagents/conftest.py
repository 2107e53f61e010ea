import os

import pytest

from tests.model_server import cell
from tests.support import PROVIDER_VARIABLE


def obey(request):
    """A model whose task is its script: `do CELL ;; CELL`, and then the last output as its answer.

    Any other task is a query, which it answers in capitals.
    """
    said = [
        (i, text)
        for i, (role, text) in enumerate(request.messages)
        if role == "user" and text[0] != "["
    ]
    index, task = said[-1]
    if not task.startswith("do "):
        return task.split("\n\n[")[0].upper()
    cells = task.removeprefix("do ").split("\n\n")[0].split(" ;; ")
    done = sum(role == "assistant" for role, _ in request.messages[index:])
    outputs = [text for role, text in request.messages if role == "tool"]
    return cell(cells[done]) if done < len(cells) else outputs[-1].split("\n[")[0].strip()


@pytest.fixture
def server(server):
    server.respond = obey
    return server


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    from distributed import LocalCluster

    config = tmp_path_factory.mktemp("shared-config")
    with pytest.MonkeyPatch.context() as patch:
        for name in filter(PROVIDER_VARIABLE.match, list(os.environ)):
            patch.delenv(name)
        running = LocalCluster(
            host="127.0.0.1",
            n_workers=2,
            threads_per_worker=2,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            env={"RLM_CONFIG_DIR": str(config), "no_proxy": "127.0.0.1"},
        )
    with running:
        yield running.scheduler_address, config


@pytest.fixture(params=["local", "cluster"])
def where(request, monkeypatch, server):
    """Set through the environment, so that it holds for commands too."""
    monkeypatch.setenv("RLM_MODEL", server.options()["model"])
    monkeypatch.setenv("RLM_BASE_URL", server.options()["base_url"])
    if request.param == "cluster":
        address, config = request.getfixturevalue("cluster")
        monkeypatch.setenv("RLM_CLUSTER", address)
        monkeypatch.setenv("RLM_CONFIG_DIR", str(config))
    return request.param
