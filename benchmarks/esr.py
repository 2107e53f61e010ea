"""The state graph: the context's size, its growth, and one change in a large graph.

python -m benchmarks.esr [context] [chain] [shuffled] [mutation] [cell]
"""

import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import rlm
from rlm_esr import Graph

_RECORDED = json.loads(
    (Path(__file__).parents[1] / "tests/data/esr-context-cases.json").read_text()
)
_WAYS = {"each new one depends on the last": 1, "the last depends on each new one": -1}
_LENGTHS = 1_250, 2_500, 5_000, 10_000
_SIZES = 100, 100_000
_SAMPLES = 300
_LINKS = 1_442, 14_213
# How many dependencies each task draws, and from how many of the tasks just before it.
_SHAPES = {
    "A chain": (1, 1),
    "Three of the last 5": (3, 5),
    "Three of the last 20": (3, 20),
    "Three of the last 100": (3, 100),
    "Three of all earlier tasks": (3, sys.maxsize),
}
_ROUNDS = 9
_FILE = {"id": "file", "type": "code", "sections": [{"name": "body", "state": "stable"}]}


def context(folder: Path) -> Iterator[str]:
    yield "| Graph | pi-esr, characters | rlm | Ratio |\n|-|-|-|-|"
    for case in _RECORDED["cases"]:
        with Graph() as graph:
            for step in case["ops"]:
                getattr(graph, step["op"])(**step["args"])
            ours, theirs = len(graph.get_context()), case["upstream_chars"]
        yield f"| {case['name']} | {theirs:,} | {ours:,} | {ours / theirs:.3f} |"


def _grow(graph: Graph, first: int, last: int, way: int) -> None:
    for n in range(first, last):
        graph.create_entity(f"e{n}", "Task", f"Step {n}", "active")
        if n:
            graph.link_relation(*(f"e{n}", f"e{n - 1}")[::way], "depends_on")


def chain(folder: Path) -> Iterator[str]:
    """On disk, with a commit for each call."""
    yield f"| Chain | {' | '.join(f'{n:,}' for n in _LENGTHS)} | Reload |\n" + "|-" * 6 + "|"
    for name, way in _WAYS.items():
        path, times = folder / f"chain{way}.db", []
        with Graph(path) as graph:
            start = time.perf_counter()
            for first, last in itertools.pairwise((0, *_LENGTHS)):
                _grow(graph, first, last, way)
                times.append(time.perf_counter() - start)
        start = time.perf_counter()
        with Graph(path) as graph:
            assert graph.get_context().count("depends_on") == _LENGTHS[-1] - 1
        times.append(time.perf_counter() - start)
        yield f"| {name} | {' | '.join(f'{seconds:.2f} s' for seconds in times)} |"


def _linking_time(count: int, each: int, reach: int, seed: int) -> float:
    chance, links, tasks = random.Random(seed), list[tuple[int, int]](), 1
    while len(links) < count:
        earlier = {chance.randrange(max(tasks - reach, 0), tasks) for _ in range(each)}
        links += [(tasks, one) for one in sorted(earlier)]
        tasks += 1
    with Graph() as graph:
        for n in range(tasks):
            graph.create_entity(f"e{n}", "Task")
        in_random_order = chance.sample(links[:count], count)
        start = time.process_time()
        for source, target in in_random_order:
            graph.link_relation(f"e{source}", f"e{target}", "depends_on")
        return time.process_time() - start


def shuffled(folder: Path) -> Iterator[str]:
    """CPU time in memory, where no commit hides the search for cycles. The sizes take turns."""
    yield f"| Dependencies | {_LINKS[0]:,} | {_LINKS[1]:,} | Ratio |\n|-|-|-|-|"
    for name, shape in _SHAPES.items():
        rounds = [[_linking_time(n, *shape, seed) for n in _LINKS] for seed in range(_ROUNDS)]
        small, large = map(statistics.median, zip(*rounds, strict=True))
        yield f"| {name} | {small:.2f} s | {large:.2f} s | {large / small:.1f} |"


def _mutations(graph: Graph, size: int, n: int) -> dict[str, Callable[[], object]]:
    """They touch entities all over the chain, and leave its size as it was."""
    index = 2 + n * 7919 % (size - 2)
    one, earlier = f"e{index}", f"e{index - 2}"
    verdict = {"evaluator": "e0", "confidence": 1, "metrics": {"n": -n}}
    return {
        "create_entity": lambda: graph.create_entity("new", "Task"),
        "link_relation, to a new entity": lambda: graph.link_relation("new", one, "part_of"),
        "link_relation, within the chain": lambda: graph.link_relation(one, earlier, "triggers"),
        "remove_relation": lambda: graph.remove_relation(one, earlier, "triggers"),
        "update_state": lambda: graph.update_state("new", "active"),
        "evaluate": lambda: graph.evaluate(one, "e0", 0.5, {"n": n}),
        "complete_task": lambda: graph.complete_task("new", [_FILE], verdict),
        "remove_entity": lambda: graph.remove_entity("new"),
    }


def mutation(folder: Path) -> Iterator[str]:
    """The two graphs take turns, so that noise hits both alike."""
    graphs = {size: Graph(folder / f"{size}.db") for size in _SIZES}
    for size, graph in graphs.items():
        with graph.transaction():
            _grow(graph, 0, size, 1)
    times: dict[str, dict[int, list[float]]] = {}
    for n, (size, graph) in itertools.product(range(_SAMPLES), graphs.items()):
        for name, work in _mutations(graph, size, n).items():
            start = time.perf_counter()
            work()
            times.setdefault(name, {}).setdefault(size, []).append(time.perf_counter() - start)
    yield "| Median | 100 entities | 100,000 | Ratio |\n|-|-|-|-|"
    for name, samples in times.items():
        small, large = (statistics.median(samples[size]) * 1e6 for size in _SIZES)
        yield f"| {name} | {small:.0f} µs | {large:.0f} µs | {large / small:.2f} |"
    for graph in graphs.values():
        graph.close()


def cell(folder: Path) -> Iterator[str]:
    """Each call also crosses to the host, and is recorded for replay and recovery."""
    code = """
for n in range(10_000):
    esr.create_entity(f"e{n}", "Task")
    if n: esr.link_relation(f"e{n}", f"e{n - 1}", "depends_on")
"""

    async def nothing() -> None:
        pass

    options = {"cwd": folder, "root": folder / ".rlm", "functions": {"nothing": nothing}}
    with rlm.Session.open("chain", **options) as session:
        built, bare = session.execute(code), session.execute("for _ in range(19_999): nothing()")
    assert built.status == bare.status == "ok", built.text + bare.text
    yield (
        f"A chain of 10,000 from a cell: {built.duration:.1f} s. As many calls to an empty host "
        f"function: {bare.duration:.1f} s. Ratio: {built.duration / bare.duration:.1f}."
    )


if __name__ == "__main__":
    for part in (context, chain, shuffled, mutation, cell):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                print(*part(Path(scratch)), sep="\n", end="\n\n", flush=True)
