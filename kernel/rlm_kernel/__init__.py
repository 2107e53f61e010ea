"""A Jupyter kernel in a process of its own (the guest), and what drives it (the host)."""
