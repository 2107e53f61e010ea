"""Asks a question of more text than any context window holds. It needs a model.

uv run examples/long_context.py "Which modules start a subprocess, and why?" [PATH ...]

The text is Python's standard library unless paths are given. The model is told its size and
shape, and reads it through cells and `llm_query_batched`.
"""

import sys
import sysconfig
from pathlib import Path

import rlm


def main(question: str, *paths: str) -> None:
    stdlib = Path(sysconfig.get_path("stdlib"))
    files = list(map(Path, paths)) or sorted(stdlib.glob("*.py"))
    with rlm.Session.open("long-context", max_tokens=3_000_000) as session:
        answer = session.ask(question, context=files)
    print(answer.text or f"No answer: {answer.reason}")
    print(f"({answer.usage.total_tokens:,} tokens in {answer.usage.requests} requests)")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except rlm.RLMError as error:
        sys.exit(str(error))
