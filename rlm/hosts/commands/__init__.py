"""Slash commands. Every interactive host reads this one table."""

from rlm.hosts.commands import session, esr, memory, plan, goal  # noqa: I001 - the order of /help
from rlm.hosts.commands.table import COMMANDS, Desk, find

__all__ = ["COMMANDS", "Desk", "esr", "find", "goal", "memory", "plan", "session"]
