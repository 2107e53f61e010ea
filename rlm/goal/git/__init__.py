"""What a run asks of git."""
