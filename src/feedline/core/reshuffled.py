"""What lets a loader give a sampler or a stream of ours a new order in each pass, without `set_epoch`."""

from __future__ import annotations


class Reshuffled:
    """A base for samplers and streams whose order goes by an epoch number.

    Only the user sets that number. A loader counts in `reshuffles` the passes that it has finished since. Ranks need
    not agree on the count, since one may make a pass alone or leave one early. So the epoch alone decides which
    samples a rank gets, and `reshuffles` may only change their order.
    """

    reshuffles = 0  # As of the latest pass, so that reading it afterwards gives that pass's order.
    was_read = False  # Whether the user has read it since. They may count on that order, so the next pass keeps it.
    epochs_set = 0  # How often the epoch was set. A loader learns from it of a call that repeats the same number.

    def note_epoch_set(self) -> None:
        self.reshuffles = 0
        self.epochs_set += 1
