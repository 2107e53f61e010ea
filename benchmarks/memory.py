"""Measures observational memory against a scripted model on loopback.

python -m benchmarks.memory [--turns N] [--messages N]
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import rlm
from benchmarks.measure import Sample, duration, interleaved, scratch_project, table, timed
from rlm.memory.passes import Passes
from rlm.memory.policy import Memory
from rlm.memory.service import MemoryService
from tests.memory.cast import Cast, role_of
from tests.model_server import ModelServer, Request

WINDOW, LATENCY = 32_000, 0.03
Row = tuple[str, str, str]


class _Meter:
    """Stands between the server and the cast, and compares each request with the one before."""

    def __init__(self) -> None:
        self.cast, self.previous = Cast(WINDOW), b""
        self.sent = self.repeated = self.largest = 0

    def __call__(self, request: Request) -> Any:
        time.sleep(LATENCY)
        self.largest = max(self.largest, request.tokens)
        if role_of(request) == "Actor":
            body = json.dumps([request.body["tools"], request.body["messages"]]).encode()
            self.sent += len(body)
            self.repeated += len(os.path.commonprefix([body, self.previous]))  # noqa: RUF071
            self.previous = body
        return self.cast(request)


@contextlib.contextmanager
def _spans(owner: type, name: str) -> Iterator[list[tuple[float, float]]]:
    spans, method = [], getattr(owner, name)

    async def timed_method(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = await method(*args, **kwargs)
        spans.append((started, time.perf_counter()))
        return result

    with mock.patch.object(owner, name, timed_method):
        yield spans


def long_session(turns: int, buffered: bool) -> list[str]:
    meter, memory = _Meter(), {} if buffered else {"buffer_tokens": False}
    with (
        ModelServer(meter, keep_requests=False) as server,
        rlm.Session.open(
            f"buffered-{buffered}", **server.options(), context_window=WINDOW, memory=memory
        ) as session,
        _spans(Memory, "make_room") as checks,
        _spans(Passes, "_ask") as passes,
    ):
        assert session.ask(f"work {turns}", max_steps=turns + 1).status == "completed"
    assert not meter.cast.refused
    del checks[0]  # It imports the SDK.
    # A pass that ends while the agent is making room is one that it may have waited for.
    waits = [b - a for a, b in checks if b - a > LATENCY and any(a < end < b for _, end in passes)]
    return [
        f"{meter.repeated / meter.sent:.1%}",
        f"{len(waits)}, {duration(sum(waits))} in all" if waits else "none",
        duration(statistics.median(b - a for a, b in checks)),
        f"{meter.largest:,}",
        f"{len(passes):,}",
    ]


def searches(count: int) -> Iterator[Row]:
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(3, 9))) for _ in range(20_000)]
    with rlm.Session.open("search") as session:
        memory = session._session._tree.service(MemoryService)
        store = memory.context.store
        with store.database.transaction():
            for number in range(count):
                text = " ".join(rng.choices(words, k=60)) + f" E{number:06}: shard/{number} failed"
                store.transcript.append("user", text, {"notes": []})
        yield "Indexing them all at once", duration(timed(memory.store.index_messages).seconds), ""

        def scan(query: str) -> None:
            select = "SELECT id FROM messages WHERE text LIKE ? LIMIT 10"
            store.database.query(select, f"%{query}%")

        for name, query, found in (
            ("One match", f"E{count // 2:06}: shard/", 1),
            ("No match", "connection reset", 0),
            ("A word in every message", "failed", 10),
        ):

            def search(query: str = query, found: int = found) -> Sample:
                result = session.execute(f"len(memory.search({query!r}))")
                assert result.result == str(found), result.text
                return Sample(result.duration)

            ours, peer = interleaved(15, search, lambda q=query: timed(lambda: scan(q)))
            yield name, duration(ours.seconds), duration(peer.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=2000)
    parser.add_argument("--messages", type=int, default=100_000)
    options = parser.parse_args()
    measures = (
        "Request bytes that repeat the last request's prefix",
        "Waits for a pass",
        "Memory's own work in a turn, median",
        "Largest request, in tokens",
        "Passes",
    )
    with scratch_project():
        columns = [long_session(options.turns, buffered) for buffered in (True, False)]
        header = f"{options.turns:,} turns", "Default", "`buffer_tokens = false`"
        print(table(header, zip(measures, *columns, strict=True)), end="\n\n", flush=True)
        header = f"{options.messages:,} messages", "A cell that searches", "SQLite's `LIKE` alone"
        print(table(header, searches(options.messages)))


if __name__ == "__main__":
    main()
