"""The signals that tell a host to save and end."""

import os
import signal
import stat


def ending() -> list[signal.Signals]:
    """A SIGHUP that is ignored, as under `nohup`, stays ignored."""
    ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM] if ignored else [signal.SIGTERM, signal.SIGHUP]


def leave_a_closed_terminal() -> None:
    """Each write to it would raise, on the way to the last save. It is a device, but no tty."""
    for descriptor in (1, 2):
        if stat.S_ISCHR(os.fstat(descriptor).st_mode) and not os.isatty(descriptor):
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)
