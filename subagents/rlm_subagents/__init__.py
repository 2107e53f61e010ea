"""Model-call fan-out, child agents, and the one budget that covers them all."""
