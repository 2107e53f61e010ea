import itertools
import json
import random
import subprocess
import threading

import pytest

from tests.memory.cast import ERROR, remembered, role_of, turns_known
from tests.support import cli, run, start_cli


@pytest.mark.parametrize(
    ("turns", "window"),
    [(120, 6000), pytest.param(2000, 32_000, marks=[pytest.mark.long, pytest.mark.timeout(900)])],
)
def test_a_session_outlasts_its_window_and_two_kills(server, cast, open_session, turns, window):
    cast.window, reached, rng = window, threading.Event(), random.Random(7)

    def respond(request):
        # The first kill lands in a pass, and the second at a cell.
        known = max(turns_known(request), default=0)
        respond.turn = max(respond.turn, known)
        if role_of(request) == respond.role and respond.turn >= respond.kill_at:
            reached.set()
        return cast(request)

    server.respond, respond.turn = respond, 0
    flags = "-s", "long", "--context-window", window, "--max-steps", 5000, *server.flags()
    for respond.role, share, task in (("Observer", 0.3, [f"work {turns}"]), ("Actor", 0.6, [])):
        respond.kill_at = turns * share + rng.randrange(10)
        reached.clear()
        with start_cli("run", *task, *flags, stderr=subprocess.DEVNULL) as process:
            assert reached.wait(400)
            process.kill()
    assert cli("run", *flags).stdout == f"Reached turn {turns}.\n"

    assert not cast.refused and "Reflector" in map(role_of, server.requests)
    asked = [request for request in server.requests if role_of(request) == "Actor"]
    for request in asked:
        assert (known := turns_known(request)) == list(range(1, len(known) + 1))
    assert len(known) == turns and "0x1F3" not in json.dumps(asked[-1].body)
    assert all(b.extends(a) for a, b in itertools.pairwise(asked) if remembered(a) == remembered(b))

    session = open_session("long")
    found = run(session, "memory.raw(memory.search('shard 7 lacks')[0].id).messages[0].text")
    assert ERROR in eval(found)
    spans = eval(run(session, "[s for group in memory.observations() for s in group.sources]"))
    covered = [id for a, b in (map(int, s.split(":")) for s in spans) for id in range(a, b + 1)]
    assert covered == list(range(2, covered[-1] + 1)) and f":{covered[-1]}\n" in remembered(
        asked[-1]
    )
