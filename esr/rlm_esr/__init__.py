"""The state graph: work, quality gates and evidence, with notes on each entity."""

from rlm_esr.closure import Policy
from rlm_esr.graph import Graph
from rlm_esr.records import ESRError, JournalEntry, Note

__all__ = ["ESRError", "Graph", "JournalEntry", "Note", "Policy"]
