"""Joins ESR, memory, plans and goals to a live session."""
