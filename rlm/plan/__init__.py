"""Plan once, and run the plan batch by batch."""
