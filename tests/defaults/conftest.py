import pytest

from tests.model_server import ModelServer


@pytest.fixture
def hosted(monkeypatch):
    """Stands for Anthropic, which a run with no flags would choose."""
    with ModelServer(lambda request: "From far away.") as running:
        monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-made-up-0123456789")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", running.url)
        yield running
