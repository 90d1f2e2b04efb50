"""A user's sampler or dataset that saves its own position, through `state_dict` and `load_state_dict`."""

from __future__ import annotations

import copy
from typing import Any

import torch


def has_hooks(value: Any) -> bool:
    """Whether it saves its own position. A module's `state_dict` is about something else."""
    stateful = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    return stateful and not isinstance(value, torch.nn.Module)


def load_into(owner: Any, state: Any) -> None:
    """Load a state through its hooks, but keep an epoch that the user has set since."""
    epoch = getattr(owner, "epoch", None)
    owner.load_state_dict(copy.deepcopy(state))
    if isinstance(epoch, int) and hasattr(owner, "set_epoch") and owner.epoch < epoch:
        owner.set_epoch(epoch)
