"""The parts of the loader that are the same for every kind of dataset. They know a dataset only as a `Feed`."""
