"""In place of `torch.utils.data.backward_compatibility`."""


def worker_init_fn(worker_id: int) -> None:
    """Does nothing. It used to divide a pipe among the workers, which every loader now does by itself."""
