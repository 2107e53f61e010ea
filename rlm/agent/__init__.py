"""The one-tool agent."""
