"""Goals: unattended work towards a checkable condition."""
