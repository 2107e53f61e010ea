"""What cells have made of logging's configuration, as opposed to what libraries set on import."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rlm_namespace.rebuild import usable_handlers


class _Configuration(NamedTuple):
    level: int = logging.NOTSET
    propagate: bool = True
    disabled: bool = False
    handlers: tuple[Any, ...] = ()
    filters: tuple[Any, ...] = ()


_DEFAULT = _Configuration()


class Loggers:
    def __init__(self) -> None:
        self._baseline = _snapshot()

    def capture(self) -> dict[str, Any]:
        now = _snapshot()
        return {name: tuple(one) for name, one in now.items() if self._is_changed(name, one)}

    def restore(self, state: dict[str, Any]) -> None:
        for name, (level, propagate, disabled, handlers, filters) in state.items():
            logger = logging.getLogger(name)
            logger.setLevel(level)
            logger.propagate, logger.disabled = propagate, disabled
            logger.handlers, logger.filters = usable_handlers(handlers), list(filters)

    def _is_changed(self, name: str, configuration: _Configuration) -> bool:
        return configuration != self._baseline.get(name, _DEFAULT)

    @contextmanager
    def importing(self, *, in_project: bool, again: bool) -> Iterator[None]:
        """An import that is repeated has had its effect, and cells may have changed that since."""
        before = _snapshot()
        try:
            yield
        finally:
            for name, now in _snapshot().items():
                if now == (old := before.get(name, _DEFAULT)):
                    continue
                was_changed = self._is_changed(name, old)
                if not (in_project or was_changed):
                    self._baseline[name] = now
                elif again and was_changed:
                    self.restore({name: old})


def _snapshot() -> dict[str, _Configuration]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {
        name: _Configuration(
            one.level, one.propagate, one.disabled, tuple(one.handlers), tuple(one.filters)
        )
        for name, one in loggers.items()
        if isinstance(one, logging.Logger)
    }
