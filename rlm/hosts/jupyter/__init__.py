"""Sessions as notebooks, pages and scripts, and a Jupyter kernel that is a session."""
