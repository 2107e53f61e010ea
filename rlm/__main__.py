"""The entry point of `rlm` and `python -m rlm`."""

import gc
import sys


def main() -> None:
    try:
        from rlm.hosts import cli

        cli.main()
    except KeyboardInterrupt:  # It came before there was anything to stop.
        sys.exit(130)
    finally:
        gc.freeze()  # Collecting a model SDK's classes, as Python exits, takes a second.


if __name__ == "__main__":
    main()
