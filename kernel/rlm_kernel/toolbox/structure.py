"""Finds and replaces definitions in Python source."""

import difflib
import io
import re
import tokenize
from pathlib import Path
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from rlm_kernel.toolbox import text
from rlm_kernel.toolbox.records import Definition

_Node = cst.FunctionDef | cst.ClassDef
_BLOCK = "if 1:\n"


class _OneLine(cst.CSTTransformer):
    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        broken = isinstance(updated_node, cst.ParenthesizedWhitespace)
        return cst.SimpleWhitespace(" ") if broken else updated_node


class _Finder(cst.CSTVisitor):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, module: cst.Module) -> None:
        self.found: list[Definition] = []
        self._module = module
        self._scope: list[_Node] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        if isinstance(node, _Node):
            in_class = bool(self._scope) and isinstance(self._scope[-1], cst.ClassDef)
            kind = "method" if in_class else "function"
            self._scope.append(node)
            first = self.get_metadata(PositionProvider, (*node.decorators, node)[0])
            definition = Definition(
                ".".join(scope.name.value for scope in self._scope),
                "class" if isinstance(node, cst.ClassDef) else kind,
                first.start.line,
                self.get_metadata(PositionProvider, node).end.line,
                self._signature(node),
            )
            self.found.append(definition)
        return not isinstance(node, cst.SimpleStatementLine)

    def on_leave(self, original_node: cst.CSTNode) -> None:
        if isinstance(original_node, _Node):
            self._scope.pop()

    def _signature(self, node: _Node) -> str:
        header: Any = node.with_changes(
            decorators=(),
            leading_lines=(),
            lines_after_decorators=(),
            body=cst.SimpleStatementSuite([cst.Pass()]),
        )
        code = " ".join(self._module.code_for_node(header.visit(_OneLine())).split())
        return re.sub(r"(?<=\() | (?=\))", "", code).removesuffix(": pass")


def _parse(source: str, filename: str) -> list[Definition]:
    try:
        module = cst.parse_module(source.removeprefix(text.BOM))
    except cst.ParserSyntaxError as error:
        raise SyntaxError(f"{filename}, line {error.editor_line}: {error.message}") from None
    finder = _Finder(module)
    MetadataWrapper(module, unsafe_skip_copy=True).visit(finder)
    return finder.found


def _read(path: Path) -> tuple[str, str]:
    data = text.read(path)
    encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
    return data.decode(encoding), encoding


def outline(path: Path) -> list[Definition]:
    return _parse(_read(path)[0], str(path))


def _find(name: str, source: str, path: Path) -> Definition:
    known = _parse(source, str(path))
    matches = [definition for definition in known if definition.name == name]
    if not matches:
        close = difflib.get_close_matches(name, [definition.name for definition in known], 1)
        hint = f"; try {close[0]}" if close else ""
        raise ValueError(f"{path} does not define {name}{hint}")
    if len(matches) > 1:
        places = ", ".join(str(definition.line) for definition in matches)
        raise ValueError(f"{path} defines {name} more than once (lines {places}); use tools.edit")
    return matches[0]


def replace(path: Path, name: str, source: str) -> str:
    """libcst finds the lines and renders the new ones. All the others are copied as they are."""
    before, encoding = _read(path)
    old = _find(name, before, path)
    lines = io.StringIO(before, newline="").readlines()  # Python ends a line at a lone CR too.
    first, last = lines[old.line - 1], lines[old.end_line - 1]
    margin = first[: len(first) - len(first.lstrip(" \t"))]
    new = _indented(source, margin, cst.parse_module(before.removeprefix(text.BOM)).default_indent)
    new = new if last.endswith(("\n", "\r")) else new.rstrip("\n")
    replaced = "".join(lines[old.line - 1 : old.end_line])
    new = text.with_endings_of(replaced if "\n" in replaced else before, new)
    after = "".join([*lines[: old.line - 1], new, *lines[old.end_line :]])
    _parse(after, f"{path} after the change")
    text.store(path, after.encode(encoding))
    return text.diff(path, before, after)


def _indented(source: str, margin: str, unit: str) -> str:
    """Re-indent code as a tree, since adding spaces to lines would alter multi-line strings."""
    source = re.sub(r"\A\s*\n", "", source.replace("\r\n", "\n")).rstrip() + "\n"
    nested = bool(re.match(r"(?:[ \t]*(?:#.*)?\n)*[ \t]+[^#\s]", source))
    try:
        module = cst.parse_module(_BLOCK + source if nested else source)
    except cst.ParserSyntaxError as error:
        raise SyntaxError(f"the new source is not valid Python: {error.message}") from None
    if nested and len(module.body) > 1:
        raise ValueError("the statements of the new source must all start at the same margin")
    if ("\t" in module.default_indent) != ("\t" in unit):
        module = module.with_changes(default_indent=unit).visit(_DefaultIndent())
    block: Any = module.body[0].body if nested else module
    if not any(isinstance(statement, _Node) for statement in block.body):
        raise ValueError("the new source must be a whole `def` or `class`")
    body: list[Any] = [*module.header, *block.body, *block.footer]
    if nested:
        body += module.footer
    wrapped = cst.If(cst.Integer("1"), cst.IndentedBlock(body, indent=margin or " "))
    return module.code_for_node(wrapped if margin else cst.Module(body)).removeprefix(_BLOCK)


class _DefaultIndent(cst.CSTTransformer):
    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        is_block = isinstance(updated_node, cst.IndentedBlock | cst.Match)
        return updated_node.with_changes(indent=None) if is_block else updated_node
