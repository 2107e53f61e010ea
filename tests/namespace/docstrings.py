"""Makes programs of the examples in installed packages. It reads their source, and imports none."""

import ast
import builtins
import contextlib
import importlib.util
import random
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.namespace.programs import (
    Program,
    assigned,
    assigned_in,
    imported,
    telling_points,
)

_STRING = re.compile(r'[rR]?""".*?"""', re.DOTALL)
_EXAMPLE = re.compile(r"^ *>>>.*(?:\n *\.\.\.(?: .*)?$)*", re.MULTILINE)
_PROMPT = re.compile(r"^ *(?:>>>|\.\.\.) ?", re.MULTILINE)
_STAR_IMPORT = re.compile(r"^from ([\w.]+) import \*", re.MULTILINE)
_UNSEEDED = re.compile(r"\b(default_rng|RandomState|SeedSequence|Random|PCG64\w*|MT19937|seed)\(\)")
_MAX_CELLS = 40

# Examples take these for granted.
_CUSTOMARY = {
    "F": "import torch.nn.functional as F",
    "nn": "from torch import nn",
    "np": "import numpy as np",
    "nx": "import networkx as nx",
    "pa": "import pyarrow as pa",
    "pd": "import pandas as pd",
    "pl": "import polars as pl",
    "plt": "import matplotlib.pyplot as plt",
    "torch": "import torch",
    "xr": "import xarray as xr",
}
# Matched against an example, comments included, and against its module's name. They err towards
# leaving it out.
_UNFIT = {
    "its authors do not run it": r"\+SKIP|\+REQUIRES",
    "the network": r"://|url|http|socket|fetch|download|hub\b|tutorial|flight|\bs3|gcs|hdfs|azure"
    r"|cloud|credential|catalog|database|sql|(?<!sklearn\.)\bdatasets\b|pretrained|server",
    "files": r"open\w*\(|file|path\b|temp[a-z]*dir|tmp|\b(read|write|scan|sink)_|save|dump"
    r"|\bload(txt|mat)?\(|genfromtxt|memmap|\b(io|os|fs|shutil|dataset)\b|clipboard|excel|hdf"
    r"|serializ|sample_image"
    r"|parquet|feather|netcdf|zarr|stata|to_(csv|pickle|orc|xml)|\.(csv|txt|npy|npz|png|pt|gz)\b",
    "processes": r"process|n_jobs|workers|pool\(|parallel|dask|compile|autowrap|ufuncify|codegen"
    r"|f2py|distutils|preview|graphviz|pydot|agraph|jit|inductor|dynamo|export|onnx|extension"
    r"|\btests?\b|testing|conftest|benchmark|profil|tensorboard|browser|\.show_|pyglet"
    r"|threading|texmanager|usetex",
    "devices": r"cuda|gpu|xpu|\bmps\b|mtia|accelerator|distributed|\brpc",
    "input": r"input\(|stdin|interact|init_session|breakpoint|pdb|help\(|exit\(|ginput|waitfor",
    "chance": r"empty\w*\(|ndarray\(|Tensor\(\d|resize_|\btime\b|timeit|timing|\bnow\b|today"
    r"|\b(id|hash)\(|ctypes|address|_ptr\b|__array_interface__|uuid|getsizeof|getrefcount",
}
_IS_UNFIT = re.compile("|".join(_UNFIT.values()), re.IGNORECASE)


@dataclass(frozen=True)
class Library:
    name: str
    source: str = ""
    """Where the docstrings are, if that is another module."""
    generators: tuple[str, ...] = ("numpy.random.seed",)
    """Seeds the generators, beside that of `random`, which its examples draw from."""

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.name) is not None

    @property
    def seeding(self) -> str:
        functions = (path.rpartition(".") for path in ("random.seed", *self.generators))
        return "\n".join(f"import {home}; {home}.{name}(0);" for home, _, name in functions)


def programs_of(library: Library, seed: int) -> Iterator[Program]:
    """In random order. No two have a variable's name in common, so they can share a session."""
    chance = random.Random(seed)
    docstrings = list(_docstrings(library))
    chance.shuffle(docstrings)
    for number, (module, line, literal) in enumerate(docstrings):
        # Some examples are pseudocode.
        with contextlib.suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
            source = _examples_in(ast.literal_eval(literal))
            if _IS_UNFIT.search(f"{module}\n{source}".replace("preprocessing", "")):
                continue
            home = library.name if library.source else module
            cells = _with_suffix(_cells_of(source, home), f"_{number}")
            if len(cells) <= _MAX_CELLS and (points := telling_points(cells)):
                program = Program(f"{module}:{line}", cells, chance.choice(points))
                yield program.showing_its_variables()


def _docstrings(library: Library) -> Iterator[tuple[str, int, str]]:
    """Any string with examples, since those of compiled functions are seldom docstrings."""
    origin = Path(importlib.util.find_spec(library.source or library.name).origin)
    if origin.stem == "__init__":
        top, files = origin.parents[1], sorted(origin.parent.rglob("*.p[yx]*"))
    else:
        top, files = origin.parent, [origin]
    for file in files:
        if file.suffix in (".py", ".pyx", ".pxi") and ">>>" in (text := file.read_text("utf-8")):
            module = ".".join(file.relative_to(top).with_suffix("").parts).removesuffix(".__init__")
            for match in _STRING.finditer(text):
                if ">>>" in match[0]:
                    yield module, text.count("\n", 0, match.start()) + 1, match[0]


def _examples_in(docstring: str) -> str:
    # `doctest` would refuse torch's, which go on with `>>>` where others have `...`.
    source = _PROMPT.sub("", "\n".join(_EXAMPLE.findall(docstring)))
    return _UNSEEDED.sub(r"\1(0)", source)


def _cells_of(source: str, home: str) -> list[str]:
    """A cell for each statement, after imports of what `doctest` would find in the module."""
    home = [home, *_STAR_IMPORT.findall(source)][-1]
    tree = ast.parse(_STAR_IMPORT.sub("pass", source))
    cells = [ast.unparse(one) for one in tree.body if not isinstance(one, ast.Pass)]
    read, bound = set(), set(vars(builtins))
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Load()):
                read.add(name)
            case ast.alias():
                bound.add(node.asname or node.name.partition(".")[0])
            case ast.Name(name) | ast.arg(name) | ast.ExceptHandler(name=name):
                bound.add(name)
            case ast.FunctionDef(name) | ast.ClassDef(name):
                bound.add(name)
    missing = sorted(read - bound)
    return [_CUSTOMARY.get(name, f"from {home} import {name}") for name in missing] + cells


def _with_suffix(cells: list[str], suffix: str) -> tuple[str, ...]:
    names = set().union(*map(assigned, cells), *map(imported, cells))
    trees = [ast.parse(cell) for cell in cells]
    # `import scipy.linalg` can bind no other name, and means the same in every program.
    names -= {
        alias.name.partition(".")[0]
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Import)
        for alias in node.names
        if not alias.asname
    }
    for tree in trees:
        _rename(tree, {name: name + suffix for name in names})
    return tuple(map(ast.unparse, trees))


def _rename(node: ast.AST, new: dict[str, str], members: frozenset[str] = frozenset()) -> None:
    """Parameters and a class's members keep their names, since keywords and attributes do."""
    here = {old: name for old, name in new.items() if old not in members}
    match node:
        case ast.Name():
            node.id = here.get(node.id, node.id)
        case ast.alias():
            node.asname = here.get(node.asname or node.name, node.asname)
        case ast.Global() | ast.Nonlocal():
            node.names = [here.get(name, name) for name in node.names]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.ExceptHandler():
            node.name = here.get(node.name, node.name)
    inner, body = (new, members), getattr(node, "body", [])
    if isinstance(node, ast.ClassDef):
        inner = new, assigned_in(node)
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        parameters = {one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)}
        inner = {old: name for old, name in new.items() if old not in parameters}, frozenset()
    for child in ast.iter_child_nodes(node):
        is_inside = child is body or (isinstance(body, list) and child in body)
        _rename(child, *(inner if is_inside else (new, members)))
