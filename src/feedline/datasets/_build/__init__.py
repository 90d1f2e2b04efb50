"""Making new tables and columns, in memory or in the cache."""
