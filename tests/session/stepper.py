"""A host for `test_kills.py`: keeps several variables in step, and reports each flush."""

import itertools
import json
import os

import rlm

SETUP = """
import os, random
n, trail, blocks = 0, [0], bytearray(3 << 20)
stream = random.Random(0).randbytes(900_000)
"""
# The sleep lets some kills fall between two of a cell's changes.
STEP = """
assert trail[-1] == n and stream[:64] == random.Random(n).randbytes(64)
n = {cell}
for start in range(0, len(blocks), 1 << 20):
    blocks[start : start + 8] = n.to_bytes(8)
__import__("time").sleep(0.003)
stream = random.Random(n).randbytes(900_000)
trail.append(n)
os.getpid()
"""


def say(**facts):
    os.write(1, json.dumps(facts).encode() + b"\n")


def main():
    session = rlm.Session.open("test")
    say(missing=session.restore_report.missing_cells)
    for cell in itertools.count(session.log()[-1].cell + 1):
        result = session.execute(STEP.format(cell=cell))
        assert (result.cell, result.error) == (cell, None), result.text
        try:
            session.flush()
            flushed = result.status == "ok"
        except rlm.StoreError:
            flushed = False
        say(cell=cell, flushed=flushed, kernel=int(result.result or 0), notices=result.notices)


if __name__ == "__main__":
    main()
