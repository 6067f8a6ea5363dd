"""The nodes: calling their agents, their reports and their health."""
