"""No input makes a kernel read or write outside its buffers."""

import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from feedline.imaging.renderer import resolve
from feedline.imaging.steps import Operation, as_records
from feedline.kernels import jpeg, ops, png


def fuzz(targets, rounds):
    command = [sys.executable, str(Path(__file__).with_name("fuzz.py")), targets, str(rounds)]
    # The debug allocator notices writes past what kernels allocate themselves.
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONMALLOC": "debug"})


@pytest.mark.skipif(not (jpeg.AVAILABLE and png.AVAILABLE), reason="a wheel hides its library")
def test_hostile_input_stays_within_bounds():
    done = fuzz("jpegs,pngs,exif,geometry,arrow", 1500)
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    for target in ("jpegs", "pngs", "geometry", "arrow"):  # Input that is all refused would prove nothing.
        assert min(counts[f"{target} done"], counts[f"{target} refused"]) > 50


@pytest.mark.skipif(not jpeg.AVAILABLE, reason="a wheel hides its library")
def test_the_fuzzer_notices_one_byte_too_many():
    assert -fuzz("overrun", 1).returncode in (signal.SIGSEGV, signal.SIGBUS)


@pytest.mark.parametrize(
    ("step", "size"),
    [
        (Operation(ops.RESIZE, 4, 4), (0, 5)),
        (Operation(ops.RESIZE, 4, 4), (1, 2**31)),
        (Operation(ops.RESIZE, 2**32, 2**32), (5, 5)),
        (Operation(ops.PAD, method=ops.EDGE, args=(1,) * 4), (5, 0)),
        (Operation(ops.PAD, args=(2**31 - 1,) * 4), (2, 2)),
        (Operation(ops.PAD, args=(math.nan,) * 4), (2, 2)),
    ],
)
def test_sizes_that_the_kernels_cannot_address_are_refused(step, size):
    with pytest.raises(ValueError, match=f"image of {size[0]}x{size[1]}"):
        resolve(as_records([step]), 0, 0, *size)
