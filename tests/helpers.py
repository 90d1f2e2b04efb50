import itertools
import json
import os
import random
import subprocess
import sys
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image


def photo(height, width, seed=0):
    """Smooth colour with noise on top, so that both resampling and compression have work to do."""
    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    return Image.fromarray((np.asarray(smooth) + rng.integers(-40, 40, (height, width, 3))).clip(0, 255).astype("u1"))


def assert_same(ours, theirs, atol=0):
    """The same types, structure and values."""
    if isinstance(theirs, Image.Image):
        assert (ours.mode, ours.size) == (theirs.mode, theirs.size)
        np.testing.assert_allclose(np.asarray(ours).astype(float), np.asarray(theirs).astype(float), rtol=0, atol=atol)
        return
    assert type(ours) is type(theirs), (ours, theirs)
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=atol, equal_nan=True)
    elif isinstance(theirs, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype == object:
            assert_same(ours.tolist(), theirs.tolist(), atol)
        else:
            np.testing.assert_array_equal(ours, theirs)
    elif isinstance(theirs, Mapping):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()), atol)
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs)
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other, atol)
    else:
        assert ours == theirs


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def endless(loader):
    while True:
        yield from loader


def through_json(state):
    return json.loads(json.dumps(state))


def assert_resumes_at_every_step(make, steps, rebuild=None, cuts=None):
    """Stop `make()` after each of `steps` batches, over epoch ends, and go on in a new loader from `rebuild()`.

    Both are made under the same seed. Like a training script, this saves torch's generator with the state.
    """
    seed_all(0)
    loader = make()
    batches, expected, saved = endless(loader), [], []
    for _ in range(steps):
        saved.append((through_json(loader.state_dict()), torch.get_rng_state()))
        expected.append(next(batches))
    batches.close()

    def resume(state, generator_state):
        seed_all(0)
        loader = (rebuild or make)()
        torch.set_rng_state(generator_state)
        loader.load_state_dict(state)
        return loader

    for cut in range(steps) if cuts is None else cuts:
        assert_same(list(itertools.islice(endless(resume(*saved[cut])), steps - cut)), expected[cut:])

    point = saved[0]  # And once more with a stop after every single batch.
    for batch in expected if cuts is None else ():
        loader = resume(*point)
        batches = endless(loader)
        assert_same(next(batches), batch)
        point = through_json(loader.state_dict()), torch.get_rng_state()
        batches.close()
    return expected


def script(folder, code):
    """The command that runs `code` as a program of its own."""
    path = Path(folder) / "script.py"
    path.write_text(textwrap.dedent(code))
    return [sys.executable, str(path)]


def run_script(folder, code, *args, prefix=(), **env):
    done = subprocess.run(
        [*prefix, *script(folder, code), *map(str, args)], capture_output=True, text=True, env=os.environ | env
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Made(torch.utils.data.Dataset):
    """Sample `i` is `make(i)`."""

    def __init__(self, length, make=int):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def flat(batches):
    return [value for batch in batches for value in (batch[0] if isinstance(batch, list) else batch).tolist()]


def run_ranks(folder, code, *args, succeeds=True):
    """Run `code` under torchrun, as two processes on loopback."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", script(folder, code)[1], *map(str, args)]
    done = subprocess.run(launch, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert (done.returncode == 0) == succeeds, done.stderr
    return done.stdout
