"""Tells installed modules from the user's own."""

import re
import sys
import sysconfig
from functools import cache

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_REQUIRED = f"/packages/{sys.implementation.cache_tag}-"
"""In the path of whatever `rlm.require` has installed."""
_OURS = re.compile(r"__(mp_)?main__|rlm(_(esr|kernel|namespace|subagents))?(\..*)?")


def is_ours(module_name: str) -> bool:
    return bool(_OURS.fullmatch(module_name))


@cache
def is_library(module_name: str) -> bool:
    """Whether a module is installed, rather than the user's own code."""
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    return module_name != "__main__" and is_installed(module_name, str(file))


def is_users_own(module_name: object) -> bool:
    """Not merely no library's: a compiled class may name a module that has no file."""
    name = str(module_name)
    has_file = "__file__" in getattr(sys.modules.get(name), "__dict__", ())
    return name == "__main__" or (has_file and not is_library(name))


def is_installed(module_name: str, file: str) -> bool:
    if module_name.partition(".")[0] in sys.stdlib_module_names or is_ours(module_name):
        return True
    return file.startswith(_INSTALLED) or "/site-packages/" in file or _REQUIRED in file
