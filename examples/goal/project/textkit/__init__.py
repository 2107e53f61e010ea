"""Measures English prose."""

from textkit.lexer import words as words
