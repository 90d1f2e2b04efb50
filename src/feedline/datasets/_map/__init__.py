"""`map` and `filter` on a table, and deciding when their results can be reused."""
