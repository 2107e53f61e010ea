"""Programs of cells: the names that they use, and where a reopen would put them to the test."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Self

SEPARATOR = "\n---\n"
REOPEN = "# reopen"
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Program:
    name: str
    cells: tuple[str, ...]
    reopen: int = field(default=0, compare=False)
    """How many cells run before the reopen. It is the same program wherever that is."""

    @property
    def before(self) -> tuple[str, ...]:
        return self.cells[: self.reopen]

    @property
    def after(self) -> tuple[str, ...]:
        return self.cells[self.reopen :]

    @property
    def variables(self) -> set[str]:
        return set().union(*map(assigned, self.cells))

    @property
    def imports(self) -> set[str]:
        return set().union(*map(imported, self.cells))

    def showing_its_variables(self) -> Self:
        """With a last cell for each variable, which describes it."""
        # A later cell may have deleted it, or the loop that binds it may not have run.
        show = "try: print(repr({}))\nexcept NameError: pass".format
        return replace(self, cells=(*self.cells, *map(show, sorted(self.variables))))

    def sliced_for(self, index: int) -> Self:
        """Only the cell at `index`, and the earlier ones that touch what it uses."""
        needed, kept = set(mentioned(self.cells[index])), [index]
        for earlier in reversed(range(index)):
            cell = self.cells[earlier]
            if needed & (changed(cell) | imported(cell) | (mentioned(cell) & self.variables)):
                needed |= mentioned(cell)
                kept.insert(0, earlier)
        reopen = sum(one < self.reopen for one in kept)
        return replace(self, cells=tuple(self.cells[one] for one in kept), reopen=reopen)


def telling_points(cells: Sequence[str]) -> list[int]:
    """Where a reopen comes between giving something a value and using it."""
    return [
        point
        for point in range(1, len(cells))
        if set().union(*map(changed, cells[:point])) & set().union(*map(mentioned, cells[point:]))
    ]


def listing(programs: Sequence[Program]) -> str:
    """The programs as the one `.cells` file that they amount to when they share a session."""
    before = (cell for program in programs for cell in program.before)
    after = (cell for program in programs for cell in program.after)
    return SEPARATOR.join((*before, REOPEN, *after))


def parse(name: str, text: str) -> Program:
    cells = [cell.strip() for cell in text.split(SEPARATOR)]
    reopen = cells.index(REOPEN) if REOPEN in cells else 0
    return Program(name, tuple(cell for cell in cells if cell != REOPEN), reopen)


def in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """As `ast.walk`, but it stays out of inner scopes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*DEFINITIONS, *_COMPREHENSIONS, ast.Lambda)):
            yield from in_scope(child)


def assigned_in(scope: ast.AST) -> frozenset[str]:
    return frozenset(
        node.name if isinstance(node, DEFINITIONS) else node.id
        for node in in_scope(scope)
        if isinstance(node, DEFINITIONS)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    )


@cache
def assigned(cell: str) -> frozenset[str]:
    return assigned_in(ast.parse(cell))


@cache
def imported(cell: str) -> frozenset[str]:
    aliases = (node for node in in_scope(ast.parse(cell)) if isinstance(node, ast.alias))
    return frozenset(alias.asname or alias.name.partition(".")[0] for alias in aliases)


@cache
def mentioned(cell: str) -> frozenset[str]:
    return frozenset(node.id for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Name))


@cache
def changed(cell: str) -> frozenset[str]:
    """What it assigns, or assigns a part of, as `mp.dps = 50` does."""
    parts = (
        node.value
        for node in in_scope(ast.parse(cell))
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
    )
    return assigned(cell).union(*(mentioned(ast.unparse(part)) for part in parts))
