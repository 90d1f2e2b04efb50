"""The memory that batches and caches are made in."""
