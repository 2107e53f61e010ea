import pytest

from tests.memory.cast import Cast


@pytest.fixture
def cast(server):
    server.respond = Cast()
    return server.respond


@pytest.fixture
def agent(open_session, server, cast):
    """Opens a session with thresholds that a few turns reach."""

    def agent_(name="test", options=None, **memory):
        small = {"message_tokens": 2000, "observation_tokens": 2000, "adaptive": False}
        return open_session(name, **server.options(), **options or {}, memory=small | memory)

    return agent_
