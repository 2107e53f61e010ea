"""Opens sessions: their kernels, their systems and their trees of children."""
