"""Time contenders side by side, each in a process of its own, and print a table."""

from __future__ import annotations

import argparse
import collections
import functools
import gc
import multiprocessing
import os
import re
import statistics
import time
import timeit
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from feedline.core.host import cores_here

CORES = cores_here()
WORKER_SETTINGS = [{"num_workers": 0}, {"num_workers": CORES}, {"num_workers": CORES, "persistent_workers": True}]
_ratios: dict[str, float] = {}


@dataclass
class Contender:
    """`make(**settings)` returns something to iterate once per epoch. The best of its `settings` counts."""

    name: str
    make: Callable[..., Iterable[Any]]
    settings: list[dict[str, Any]] = field(default_factory=lambda: [{}])


def _epochs(contender: Contender, settings: dict[str, Any], epochs: int, results: Any) -> None:
    try:
        loader, seconds = contender.make(**settings), []
    except ModuleNotFoundError as error:
        results.send(error.name)
        return
    # Quick epochs are repeated until they add up to a time that can be trusted.
    while len(seconds) < epochs or (sum(seconds[1:]) < 1 and len(seconds) < 100):
        start = time.perf_counter()
        for _ in loader:
            pass
        seconds.append(time.perf_counter() - start)
    results.send(statistics.median(seconds[1:]))


def _measure(contender: Contender, settings: dict[str, Any], epochs: int) -> float | str:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_epochs, args=(contender, settings, epochs, theirs))
    process.start()
    theirs.close()
    seconds = ours.recv()
    process.join()
    return seconds


def compare(title: str, samples: int, peers: list[Contender], ours: list[Contender], epochs: int = 4) -> None:
    """Print samples per second, as the median of the epochs after the first, and our ratio to each peer."""
    rates: dict[str, tuple[float, dict[str, Any]]] = {}
    for contender in peers + ours:
        for settings in contender.settings:
            seconds = _measure(contender, settings, epochs)
            if isinstance(seconds, str):
                print(f"{contender.name} is left out: {seconds} is not installed.")
                break
            if samples / seconds > rates.get(contender.name, (0,))[0]:
                rates[contender.name] = samples / seconds, settings
    names = [peer.name for peer in peers if peer.name in rates]
    print(f"\n### {title}\n")
    print("| | Samples/s | " + "".join(f"x {name} | " for name in names) + "Best settings |")
    print("|---|--:|" + "--:|" * len(names) + "---|")
    for name, (rate, settings) in rates.items():
        ratios = "".join("| " if name in names else f"{rate / rates[peer][0]:.1f} | " for peer in names)
        shown = ", ".join(f"{key}={value}" for key, value in settings.items())
        print(f"| {name} | {rate:,.0f} | {ratios}{shown} |", flush=True)


def drain(items: Iterable[Any]) -> None:
    collections.deque(items, 0)


def _best(calls: list[Callable[[], Any]], patience: float) -> list[float]:
    """Each one's least time in up to 20 turns. They take turns, since the machine's speed and memory drift."""
    turns: list[list[float]] = []
    while len(turns) < 20 and sum(map(sum, turns)) < (patience * 2 if len(turns) < 3 else patience / 5):
        turns.append([timeit.timeit(call, gc.enable, number=1) for call in calls])
    return [min(seconds) for seconds in zip(*turns, strict=True)]


def compare_calls(
    title: str, libraries: dict[str, Any], calls: dict[str, Callable[[Any], Any]], patience: float = 1
) -> None:
    """Print the best time of each `call(library)`. The first library is the peer, and the second is ours."""
    only = os.environ.get("ONLY", "")
    if calls := {name: call for name, call in calls.items() if re.search(only, f"{title}: {name}")}:
        heads = " | ".join(f"{name}, ms" for name in libraries)
        print(f"\n### {title}\n\n| | {heads} | Ratio |\n|---|--:|--:|--:|")
        gc.collect()
        gc.freeze()  # Or whichever side set off a full collection would pay for all of torch's objects.
    for name, call in calls.items():
        peer, ours = _best([functools.partial(call, library) for library in libraries.values()], patience)
        _ratios[f"{title}: {name} ({1000 * ours:,.2f} ms)"] = peer / ours
        print(f"| {name} | {1000 * peer:,.2f} | {1000 * ours:,.2f} | {peer / ours:.2f} |", flush=True)


def summary() -> None:
    """Of all the calls that were compared, with those that lose by more than the noise."""
    ratios = sorted(_ratios.values())
    print(f"\n{len(ratios)} cases, median {statistics.median(ratios):.1f}; {sum(r >= 2 for r in ratios)} reach 2.")
    for case in sorted(_ratios, key=_ratios.__getitem__):
        if _ratios[case] < 0.9:
            print(f"- {_ratios[case]:.2f} {case}")


def run_named(benchmarks: Iterable[Callable[[Any], None]], description: str) -> None:
    """Those that the command line names, or else all. Each is given `rows` and `images`."""
    named = {function.__name__: function for function in benchmarks}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(named))
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--images", type=Path, help="a folder of JPEGs, without which image cases are left out")
    arguments = parser.parse_args()
    for name in arguments.names:
        named[name](arguments)
