"""Run generated programs on feedline and on the tool that it replaces, and report those whose results differ.

    python tests/differential/run.py COUNT [KIND ...] [--first SEED]

Each kind is a module beside this one. Its `check(seed)` makes one program from the seed, runs it on both sides, and
raises if they differ in any way that docs/migrating.md does not list.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

KINDS = sorted(path.stem.removesuffix("_programs") for path in Path(__file__).parent.glob("*_programs.py"))


def checker(kind):
    return importlib.import_module(f"differential.{kind}_programs").check


def count_faults(kind, seeds):
    check, faults, began = checker(kind), 0, time.perf_counter()
    for seed in seeds:
        try:
            check(seed)
        except Exception:
            faults += 1
            print(f"{kind}, seed {seed}:\n{traceback.format_exc(limit=-3)}", flush=True)
    print(f"{kind}: {faults} of {len(seeds)} programs differ ({time.perf_counter() - began:.0f} s)", flush=True)
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int, help="programs of each kind")
    parser.add_argument("kinds", nargs="*", default=KINDS, help=f"of {', '.join(KINDS)}")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    sys.path[0] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(FEEDLINE_CACHE=f"{scratch}/feedline", HF_HOME=f"{scratch}/hf", HF_HUB_OFFLINE="1")
        os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1")
        seeds = range(options.first, options.first + options.count)
        return sum([count_faults(kind, seeds) for kind in options.kinds]) > 0


if __name__ == "__main__":
    sys.exit(main())
