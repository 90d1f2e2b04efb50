"""Where tasks run, and how their results come back in order."""
