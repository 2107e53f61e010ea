"""Recognises a cell that only reads built-in data: it stores into nothing and calls only readers.

All that is not listed here counts as a possible change. The proof holds only if every variable that
the cell loads is built-in data, which is for the caller to check.
"""

import ast
import builtins
from collections.abc import Container, Iterable
from typing import NamedTuple

_FUNCTIONS = {
    name: vars(builtins)[name]
    for name in (
        *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "filter", "float", "format"),
        *("frozenset", "int", "isinstance", "iter", "len", "list", "map", "max", "min", "next"),
        *("print", "range", "repr", "reversed", "round", "set", "sorted", "str", "sum", "tuple"),
        "zip",
    )
}
_METHODS = {name for name in dir(str) if name[0] != "_" and not name.startswith("format")}
_METHODS -= {"encode"}  # It may import a codec.
_METHODS |= {"get", "keys", "values", "items", "copy", "union", "intersection", "difference"}
_SCALARS = (int, float, bool, str)
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_HARMLESS = (
    *(ast.Module, ast.Expr, ast.Assign, ast.If, ast.For, ast.Pass, ast.Break, ast.Continue),
    *(ast.Constant, ast.JoinedStr, ast.FormattedValue, ast.List, ast.Tuple, ast.Set, ast.Dict),
    *(ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Slice, ast.Starred),
    *(ast.Call, ast.keyword, ast.comprehension),
    *(ast.operator, ast.boolop, ast.unaryop, ast.cmpop, ast.expr_context),
)


class Reading(NamedTuple):
    loaded: set[str]
    bound: set[str]


def reading_in(cell: ast.Module, variables: Container[str]) -> Reading | None:
    """The global names of a cell that changes no value, but for those that it binds."""
    found, in_place, to_anything = Reading(set(), set()), set[str](), set[str]()
    waiting: list[tuple[ast.AST, frozenset[str]]] = [(cell, frozenset())]
    while waiting:
        node, local = waiting.pop()
        parts: Iterable[ast.AST] = ast.iter_child_nodes(node)
        match node:
            case ast.Name(name, _) if name in local:
                pass
            case ast.Name(name, ast.Load()):
                found.loaded.add(name)
            case ast.Name(name):
                to_anything.add(name)
            case ast.Assign([ast.Name(name)], ast.Constant(value)) if type(value) in _SCALARS:
                found.bound.add(name)
                continue
            case ast.AugAssign(ast.Name(name), _, value):
                in_place.add(name)
                parts = [value]
            case ast.Subscript(ctx=ast.Load()):
                pass
            case ast.Attribute(_, name, ast.Load()) if name in _METHODS:
                pass
            case ast.Lambda(ast.arguments([], named, None, [], [], None, []), body):
                parts, local = [body], local | {one.arg for one in named}
            case _ if isinstance(node, _COMPREHENSIONS):
                waiting.append((node.generators[0].iter, local))  # It runs outside.
                local |= _names_bound_by(node.generators)
            case _ if not isinstance(node, _HARMLESS):
                return None
        waiting += ((part, local) for part in parts)
    if in_place & to_anything:  # `+=` might change, through a new name, a list that is only read.
        return None
    found.loaded.update(in_place)
    found.bound.update(in_place, to_anything)
    preloaded = (name for name in found.loaded & vars(builtins).keys() if name not in variables)
    return found if all(vars(builtins)[n] is _FUNCTIONS.get(n) for n in preloaded) else None


def _names_bound_by(clauses: list[ast.comprehension]) -> set[str]:
    targets = (node for clause in clauses for node in ast.walk(clause.target))
    return {n.id for n in targets if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
