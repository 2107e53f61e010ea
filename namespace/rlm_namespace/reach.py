"""Which global names a piece of code can get at.

The answer may be too large, which costs time. It must not be too small, which would cost a value.
"""

import dis
import re
import types
import unicodedata
from functools import lru_cache

EVERYTHING = "*"

_IDENTIFIER = re.compile(r"[^\W\d]\w*")
_DYNAMIC_BUILTINS = frozenset({"globals", "eval", "exec"})
_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_BACK_DOORS = frozenset(
    {
        *("__main__", "__globals__", "__builtins__", "builtins", "__subclasses__"),
        *("f_globals", "f_locals", "f_back", "_getframe", "currentframe"),
        *("get_objects", "get_referrers", "user_ns", "user_global_ns"),
    }
)
_SELF_CONTAINED_MAGICS = "time|timeit|matplotlib|cd|pwd|env|pip|bash|sh|capture|writefile|config"
_DYNAMIC_SOURCE = re.compile(
    rf"""
      (?<![\w.]) (?: globals | locals | eval | exec ) \b
    | (?<![\w.]) (?: vars | dir ) \s* \( \s* \)
    | \b sys\.modules \b
    | \.(?: query | eval ) \( (?: \s* f["'] | [^)\n]* @["'{{] )  # a name computed for pandas
    | \b get_ipython \b (?! \(\)\. (?: system | getoutput
                                     | run_\w+_magic\('(?: {_SELF_CONTAINED_MAGICS} )' ) )
    """,
    re.VERBOSE,
)
_ANNOTATED = re.compile(r"^\w+ *: *\S", re.MULTILINE)
# These mention names without reading them.
_HARMLESS = re.compile(
    r"""
      \b rlm\.forget\( (?: \s* ["']\w+["'] \s* ,? )* \s* \)
    | \b __name__ \s* == \s* ["']__main__["']
    """,
    re.VERBOSE,
)


def names_in_text(text: str) -> set[str]:
    # Python normalises identifiers, so `µ` and `μ` are one variable.
    return set(_IDENTIFIER.findall(unicodedata.normalize("NFKC", text)))


def names_in_cell(source: str) -> set[str]:
    """Identifiers in a cell's Python source, strings included: `df.query("a > @limit")`."""
    source = _HARMLESS.sub("", source)
    names = names_in_text(source)
    if names & _BACK_DOORS or _DYNAMIC_SOURCE.search(source):
        names.add(EVERYTHING)
    if _ANNOTATED.search(source):
        names.add("__annotations__")
    return names


@lru_cache(maxsize=4096)
def names_in_code(code: types.CodeType) -> frozenset[str]:
    names = set(code.co_names)
    if names & _DYNAMIC_BUILTINS:
        # `model.eval()` is an attribute, and reaches nothing.
        loads = (op for op in dis.get_instructions(code) if op.opname in _NAME_LOADS)
        if any(op.argval in _DYNAMIC_BUILTINS for op in loads):
            names.add(EVERYTHING)
    if "get_ipython" in names or {"sys", "modules"} <= names:
        names.add(EVERYTHING)
    constants = list(code.co_consts)
    while constants:
        match constants.pop():
            case types.CodeType() as inner:
                names |= names_in_code(inner)
            case str(text):
                names |= names_in_text(text)
            case tuple() | frozenset() as items:
                constants += items
    if names & _BACK_DOORS:
        names.add(EVERYTHING)
    return frozenset(names)
