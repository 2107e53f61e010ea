"""Settings: arguments, then `RLM_*` variables, then the project's config, then the user's."""

import dataclasses
import difflib
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import platformdirs

from rlm_namespace.errors import UntrustedError, UsageError

# A project's config can arrive in a clone, and these would send keys or code elsewhere.
_NEED_TRUST = ("base_url", "pass_env", "cluster")


def _positive(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"gt": 0})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    model: str | None = None
    base_url: str | None = None
    subagent_model: str | None = None
    pass_env: tuple[str, ...] = ()
    max_steps: int = _positive(200)
    max_output_tokens: int | None = _positive(None)
    max_tokens: int | None = _positive(None)
    max_cost: float | None = _positive(None)
    max_time: float | None = _positive(None)
    max_depth: int = dataclasses.field(default=2, metadata={"ge": 0})
    concurrency: int = _positive(8)
    query_concurrency: int = _positive(16)
    cluster: str | None = None


_FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


def config_dir() -> Path:
    return Path(os.environ.get("RLM_CONFIG_DIR") or platformdirs.user_config_dir("rlm"))


def load_settings(root: Path, given: Mapping[str, Any], *, trust: bool) -> Settings:
    project = root / "config.toml"
    for name in given.keys() - _FIELDS.keys():
        raise TypeError(_unknown(name))
    chosen: dict[str, tuple[Any, str]] = {}
    for name, value, source in (
        *_from_file(config_dir() / "config.toml"),
        *_from_file(project),
        *_from_environment(),
        *((name, value, "") for name, value in given.items() if value is not None),
    ):
        chosen[name] = value, source
    for name in _NEED_TRUST:
        if not trust and name in chosen and chosen[name][1] == str(project):
            raise UntrustedError(
                f"{project} sets {name}, and such a file can arrive in a clone. If you trust it, "
                f"pass --trust (trust=True), or move the setting to {config_dir()}/config.toml."
            )
    return Settings(**{name: _checked(name, *found) for name, found in chosen.items()})


def _from_file(path: Path) -> Iterator[tuple[str, Any, str]]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    for name, value in table.items():
        if name not in _FIELDS:
            raise UsageError(f"{path}: {_unknown(name)}")
        yield name, value, str(path)


def _unknown(name: str) -> str:
    close = difflib.get_close_matches(name, _FIELDS, 1)
    hint = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(_FIELDS)}."
    return f"there is no setting {name!r}. {hint}"


def _from_environment() -> Iterator[tuple[str, Any, str]]:
    for name in _FIELDS:
        if value := os.environ.get(variable := f"RLM_{name.upper()}", "").strip():
            yield name, value, variable


def _checked(name: str, value: Any, source: str) -> Any:
    from typing import Annotated

    from pydantic import Field, TypeAdapter, ValidationError

    field = _FIELDS[name]
    if field.default == () and isinstance(value, str):
        value = value.replace(",", " ").split()
    try:
        annotation: Any = Annotated[field.type, Field(**field.metadata)]
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].lower()
        where = f" in {source}" if source else ""
        raise UsageError(f"{name} cannot be {value!r}{where}: {problem}") from None
