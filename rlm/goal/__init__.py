"""Have agents work unattended until a condition holds."""
