"""A user's `IterableDataset`, which runs as written."""
