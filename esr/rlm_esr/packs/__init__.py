"""Domain packs, which turn a goal into tasks and review a design."""

from rlm_esr.packs.discovery import best, discover, named, places
from rlm_esr.packs.pack import renamed

__all__ = ["best", "discover", "named", "places", "renamed"]
