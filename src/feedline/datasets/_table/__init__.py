"""Arrow columns behind an index, and picking their rows."""
