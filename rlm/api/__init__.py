"""Assembles the parts into the public `Session` and `AsyncSession`."""
