"""accelerate's own `prepare` divides any iterable among the ranks, and would lose most of one that is divided."""

from __future__ import annotations

from accelerate import data_loader

from feedline.integrations._callers import callers_in


def refuse(what: str) -> None:
    """Raise if one of accelerate's dividing loaders is reading the data that `what` divides."""
    dividers = (data_loader.DataLoaderDispatcher, data_loader.IterableDatasetShard)
    if any(issubclass(type(caller), dividers) for caller in callers_in(data_loader)):
        raise RuntimeError(
            f"{what} divides the data among the ranks, and accelerate would divide it again. Leave that out, or use "
            "feedline.integrations.accelerate.prepare or feedline.integrations.transformers.Trainer."
        )
