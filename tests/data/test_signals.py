"""A state may be taken at any moment, as by a handler for SIGTERM, and must still hold every batch not yet received."""

import copy
import os
import random
import signal
import sys

import pytest
import torch
from differential import loader_parts as parts
from helpers import Made, assert_same, seed_all

from feedline.data import DataLoader, DistributedSampler, StatefulDataLoader
from feedline.datapipes.iter import IterableWrapper
from feedline.datasets import Dataset


def stream(make=int):
    table = Dataset.from_dict({"n": range(7)})
    return table.to_iterable_dataset().map(lambda rows: {"n": list(map(make, rows["n"]))}, batched=True, batch_size=2)


LOADERS = {
    "class": lambda: DataLoader(Made(7, lambda n: (n, random.random())), 2, True, seed=0),
    "generator of the user's": lambda: DataLoader(torch.arange(7), 2, True, generator=parts.generator()),
    "distributed": lambda: DataLoader(range(14), 2, sampler=DistributedSampler(range(14), 2, 1)),
    "sampler with hooks": lambda: DataLoader(range(7), 2, sampler=parts.SamplerWithHooks(7)),
    "sampler without": lambda: DataLoader(range(7), 2, sampler=parts.EagerShuffling(7)),
    "iterable": lambda: DataLoader(parts.GloballyShuffled(7, int, None), 2),
    "iterable with hooks": lambda: StatefulDataLoader(parts.GeneratorWithHooks(7, int, None), 2),
    "own iterator with hooks": lambda: StatefulDataLoader(parts.OwnIteratorWithHooks(7, int, None), 2),
    "iterable in a worker": lambda: DataLoader(parts.IteratorWithHooks(7, int, "info"), 2, num_workers=1),
    "stream": lambda: DataLoader(stream(), 2),
    "pipe": lambda: DataLoader(IterableWrapper(range(7)).map(abs), 2),
}


def states_during_next(loader, batches):
    """The batch, and the states at all the points where Python can run a signal handler: as calls begin and end."""
    states = []

    def handler(frame, event, argument):
        is_delivery = event == "return" and frame.f_back.f_code is states_during_next.__code__
        if not is_delivery and argument not in (next, sys.setprofile) and (state := loader.state_dict()) not in states:
            states.append(state)

    sys.setprofile(lambda frame, event, argument: handler(frame, event, argument if event[0] == "c" else None))
    try:
        batch = next(batches)
    finally:
        sys.setprofile(None)
    return batch, states


@pytest.mark.parametrize("kind", LOADERS)
def test_a_state_taken_anywhere_inside_next_holds_the_coming_batch(kind):
    seed_all(0)
    loader = LOADERS[kind]()
    batches = iter(loader)
    seen = [states_during_next(loader, batches) for _ in range(4)]
    for step, (_, states) in enumerate(seen):
        assert states
        for state in states:
            seed_all(0)
            resumed = LOADERS[kind]()
            resumed.load_state_dict(copy.deepcopy(state))
            rest = list(resumed)
            if step == 0:  # Before its order is drawn, a pass follows the global generators.
                assert len(rest) == 4
            else:
                assert_same(rest, [batch for batch, _ in seen[step:]])


def numbers(batches):
    return [n for batch in batches for n in (batch["n"] if isinstance(batch, dict) else batch).tolist()]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("kind", ["stream", "pipe", "iterable"])
def test_a_real_signal_while_the_loop_waits_loses_nothing(kind, number):
    def make(make_sample):
        pipe, iterable = IterableWrapper(range(7)).map(make_sample), parts.GeneratorWithHooks(7, make_sample, None)
        return DataLoader({"stream": stream(make_sample), "pipe": pipe, "iterable": iterable}[kind], 2)

    def sample(n):
        if n == 5 and not states:
            os.kill(os.getpid(), number)
        return n

    def stop(*_):
        states.append(loader.state_dict())
        raise KeyboardInterrupt

    loader, resumed, states, seen = make(sample), make(sample), [], []
    before = signal.signal(number, stop)
    try:
        with pytest.raises(KeyboardInterrupt):
            seen.extend(loader)
    finally:
        signal.signal(number, before)
    for state in (states[0], loader.state_dict()):  # In the handler, and after the loop has been left.
        resumed.load_state_dict(state)
        assert numbers(seen) + numbers(resumed) == list(range(7))
