"""The entry point of `rlm` and `python -m rlm`."""

import sys


def main() -> None:
    try:
        from rlm.hosts import cli

        cli.main()
    except KeyboardInterrupt:  # It came before there was anything to stop.
        sys.exit(130)


if __name__ == "__main__":
    main()
