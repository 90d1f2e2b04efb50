"""A result of `map` or `filter` is reused only if nothing that the function can reach has changed."""

import collections
import copy
import dataclasses
import datetime
import enum
import functools
import gc
import importlib
import json
import logging
import math
import os
import pickle
import re
import sys
import time
import uuid
from os import getenv
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch
from helpers import run_script
from pyarrow import compute as pc
from pyarrow import parquet as pq

from feedline.datasets import Dataset, DatasetDict, load_from_disk


def numbers(size=4):
    return Dataset.from_dict({"n": range(size)})


def values(function, **options):
    return numbers().map(lambda row: {"v": function()}, **options)["v"][:]


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "feedline")
    return caplog


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Import a module from a folder that is named as pip's is."""
    (folder := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def install(text):
        (folder / "installed.py").write_text(text)
        importlib.invalidate_caches()
        sys.modules.pop("installed", None)
        return importlib.import_module("installed")

    yield install
    sys.modules.pop("installed", None)


def test_two_lambdas_of_an_installed_module_give_two_results(install):
    module = install("def split(d):\n return d.filter(lambda r: r['n'] % 2 != 0), d.filter(lambda r: r['n'] % 2 == 0)")
    assert [part["n"][:] for part in module.split(numbers())] == [[1, 3], [0, 2]]


@pytest.mark.parametrize(
    "text",
    [
        "def get(): return NUMBER",
        "SIZE = NUMBER\ndef get(): return SIZE",
        "class A:\n def __init__(self): self.x = NUMBER\ndef get(): return A().x",
        "class A:\n def __init__(self): self.x = NUMBER\nclass B(A): pass\nALL = {1: B}\ndef get(): return ALL[1]().x",
        "N = NUMBER\nclass A:\n def one(self): return N\nget = lambda a=A(): getattr(a, 'o' + 'ne')()",
        "N = NUMBER\nclass A:\n def __init__(self): self.x = lambda: 0\n def __call__(s): return N\nget = A()",
        "import sys\nN = NUMBER\nME = sys.modules[__name__]\ndef get(): return int('{0.N}'.format(ME))",
    ],
)
def test_an_installed_module_counts_by_its_code_and_values(install, text):
    for number in (1, 2):
        module = install(text.replace("NUMBER", str(number)))
        assert values(module.get) == [number] * 4


READERS = {
    "open": (lambda path: path.write_text, lambda path: int(open(path).read())),  # noqa: SIM115
    "Path": (lambda path: path.write_text, lambda path: int(Path(path).read_text())),
    "NumPy": (lambda path: path.write_text, lambda path: int(np.loadtxt(path))),
    "size": (lambda path: lambda text: path.write_text("x" * int(text)), os.path.getsize),
    "Arrow": (
        lambda path: lambda text: pq.write_table(pa.table({"a": [0] * int(text)}), path),
        lambda path: len(pq.read_table(path)),
    ),
    "compiled": (
        lambda path: lambda text: soundfile.write(path, [0.0] * int(text), 8000),
        lambda path: soundfile.info(path).frames,
    ),
    "torch": (lambda path: lambda text: torch.save(int(text), path), torch.load),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_file_that_the_function_opens_is_read_again(tmp_path, reader):
    writer, read = READERS[reader]
    for number in (1, 2):
        writer(path := tmp_path / "file.wav")(str(number))
        assert values(functools.partial(read, str(path))) == [number] * 4


def imports_it_itself():
    import os as system

    return system.environ["SETTING"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "read",
    [
        lambda: os.environ["SETTING"],
        lambda: getenv("SETTING"),
        lambda: os.path.expandvars("$SETTING"),
        lambda: eval("__import__('os').environ['SETTING']"),
        imports_it_itself,
    ],
)
def test_an_environment_variable_is_read_again(monkeypatch, read):
    for text in "ab":
        monkeypatch.setenv("SETTING", text)
        assert values(read) == [text] * 4


@pytest.mark.parametrize(
    "draw",
    [
        time.perf_counter_ns,
        lambda: time.monotonic_ns(),
        lambda: str(datetime.datetime.now()),
        functools.partial(lambda now: str(now()), datetime.datetime.now),
        lambda: str(uuid.uuid4()),
        lambda: int(np.random.SeedSequence().generate_state(1)[0]),
        lambda: torch.rand(()).item(),
        functools.partial(next, (number for number in range(99))),
        functools.partial(next, iter(range(99))),
    ],
)
def test_clocks_generators_and_iterators_give_new_values(draw):
    assert values(draw) != values(draw)


def test_attributes_of_functions_and_classes_count(monkeypatch):
    def function():
        return function.scale

    class Hidden:
        scale = 0

        def __getstate__(self):
            return {}

    hidden = Hidden()
    for number in (1, 2):
        function.scale = number
        assert values(function) == [number] * 4
    for number in (1, 2):
        Hidden.scale = number
        assert values(lambda: hidden.scale) == [number] * 4
    for number in (3, 4):
        hidden.scale = number
        assert values(lambda: hidden.scale) == [number] * 4
    for number in (1, 2):
        monkeypatch.setattr(math, "floor", lambda number=number: number)
        assert values(functools.partial(lambda: math.floor())) == [number] * 4


def test_torchs_settings_count():
    def kind():
        return str((torch.ones(1, 1) @ torch.ones(1, 1)).dtype)

    with torch.autocast("cpu"):
        assert values(kind)[0] == "torch.bfloat16"
    assert values(kind)[0] == "torch.float32"


def count(row, counts):
    counts["rows"] = counts.get("rows", 0) + 1
    return {"m": 1}


def test_a_function_that_fills_its_arguments_fills_them_every_time():
    for _ in range(2):
        given, bound, nested, array = {}, {}, {"inner": {"rows": 0}}, np.zeros(4)
        numbers().map(count, fn_kwargs={"counts": given})
        numbers().map(functools.partial(count, counts=bound))
        numbers().map(lambda row, nested=nested: count(row, nested["inner"]))
        numbers().filter(lambda row, array=array: not np.put(array, row["n"], 1))
        assert (given, bound, nested["inner"], array.sum()) == ({"rows": 4}, {"rows": 4}, {"rows": 4}, 4)


LAST = None


def remember(row):
    global LAST
    LAST = row["n"]
    return {"m": 1}


def test_a_function_that_assigns_a_global_or_writes_a_file_does_so_every_time(tmp_path):
    global LAST
    file = tmp_path / "out"
    for _ in range(2):
        LAST = None
        numbers().map(remember).map(lambda row: {"m": np.ones(1).tofile(str(file)) or 1})
        assert LAST == 3
        file.unlink()


class Deduplicator:
    def __init__(self):
        self.seen = set()

    def __call__(self, row):
        return row["n"] not in self.seen and not self.seen.add(row["n"])


def test_an_object_that_has_seen_the_training_rows_keeps_them_out_of_the_test_rows():
    for test in ([3, 4], [2, 5]):
        splits = DatasetDict(train=numbers(), test=Dataset.from_dict({"n": test})).filter(Deduplicator())
        assert splits["test"]["n"] == test[1:]


def test_what_workers_have_computed_with_a_state_each_is_not_given_to_a_call_without_workers():
    repeated = Dataset.from_dict({"n": [0] * 64})
    assert [len(repeated.filter(Deduplicator(), num_proc=count)) for count in (2, None)] == [2, 1]


def test_a_memo_may_hide_a_state():
    @functools.cache
    def seen():
        return []

    assert values(lambda: seen().append(1) or len(seen())) + values(lambda: seen().append(1) or len(seen())) == [
        *range(1, 9)
    ]


@dataclasses.dataclass(frozen=True)
class Settings:
    size: int = 2
    folder: Path = Path("data")

    def __post_init__(self):
        os.getcwd()

    def load(self):
        return self.folder.read_text()


class Colour(enum.Enum):
    RED = 1


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    @torch.no_grad()
    def forward(self):
        return torch.nn.functional.relu(self.layer(torch.tensor([1.0]))).item()


@pytest.mark.parametrize(
    "make",
    [
        lambda: functools.partial(lambda settings: settings.size + len(settings.folder.name), Settings()),
        lambda: functools.partial(lambda words, pattern: pattern.sub("", "a") in words, {"a", "b"}, re.compile("a")),
        lambda: lambda: json.dumps([math.pi, os.path.join("a", "b"), Colour.RED.name, collections.Counter("a")]),
        lambda: lambda: np.linalg.norm(np.arange(3, dtype=np.float32)) + pc.sum(pa.array([1])).as_py(),
        lambda: functools.partial(lambda table, column: table[0]["n"] + column[1], numbers(), numbers()["n"]),
        lambda: functools.partial(lambda options: options.size, SimpleNamespace(size=1)),
        lambda: torch.manual_seed(0) and Network(),
    ],
)
@pytest.mark.parametrize("num_proc", [None, 2])
def test_a_pure_function_is_computed_once(log, make, num_proc):
    assert values(make(), num_proc=num_proc) == values(make(), num_proc=num_proc)
    assert [message.split()[0] for message in log.messages] == ["Computing"]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda row: {"m": os.getpid()}, "it uses posix.getpid"),
        (lambda row: {"m": torch.rand(1)}, "it draws random numbers"),
        (functools.partial(count, counts={}), "it changes a value"),
        (lambda row: None, "it returns nothing"),
    ],
)
def test_the_log_says_why_a_result_is_not_kept(log, cache_folder, function, reason):
    numbers().map(function)
    assert f"is not cached, because {reason}" in log.text
    assert not list(cache_folder.rglob("*.arrow"))


def test_a_fingerprint_of_the_users_is_taken_at_its_word():
    def draw():
        return np.random.rand()

    assert values(draw, new_fingerprint="a") == values(draw, new_fingerprint="a") != values(draw, new_fingerprint="b")


def test_a_step_that_is_always_computed_does_not_keep_the_next_out_of_the_cache(log):
    for _ in range(2):
        log.clear()
        assert numbers().map(lambda row: {"n": os.getpid()}).map(lambda row: {"m": row["n"]})["m"][0] == os.getpid()
    assert "Computing" not in log.text


def test_a_result_that_is_not_cached_can_be_pickled_and_copied():
    mapped = numbers().map(lambda row: {"m": os.getpid()})
    pickled, copied, rows = pickle.dumps(mapped), copy.deepcopy(mapped), mapped[:]
    del mapped
    gc.collect()
    assert pickle.loads(pickled)[:] == pickle.loads(pickle.dumps(copied))[:] == rows


def test_a_saved_dataset_that_is_replaced_under_the_same_time_is_mapped_again(tmp_path):
    for number in (1, 2):
        Dataset.from_dict({"n": [number]}).save_to_disk(tmp_path)
        os.utime(next(tmp_path.glob("*.arrow")), (0, 0))
        assert load_from_disk(tmp_path).map(lambda row: {"m": row["n"]})["m"] == [number]


TOKENISING = """
    import functools, logging, sys
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from feedline.datasets import Dataset, DatasetDict

    def build(words, **options):
        backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "?"))
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="?", **options)

    def given(batch, tokenizer):
        return tokenizer(batch["text"], padding="max_length", max_length=4)

    def enclosing(tokenizer):
        return lambda row: tokenizer(row["text"], truncation=True, max_length=2)

    class Counter(logging.Handler):
        count = 0
        def emit(self, record):
            self.count += 1

    logging.getLogger("feedline").setLevel(logging.INFO)
    logging.getLogger("feedline").addHandler(computed := Counter())
    splits = DatasetDict(train=Dataset.from_dict({"text": ["a b a"]}), test=Dataset.from_dict({"text": ["b"]}))
    for words in sys.argv[1:]:
        TOKENIZER, computed.count = build(words), 0
        results = [
            splits.map(lambda batch: TOKENIZER(batch["text"], truncation=True, max_length=3), batched=True),
            splits.map(given, batched=True, fn_kwargs={"tokenizer": TOKENIZER}),
            splits.map(functools.partial(given, tokenizer=TOKENIZER), batched=True),
            splits.map(enclosing(TOKENIZER)),
            splits.map(TOKENIZER, input_columns="text"),
        ]
        print(computed.count, results[-1]["train"][0]["input_ids"])
"""


def test_tokenising_is_reused_by_a_second_run_until_the_vocabulary_changes(tmp_path):
    assert run_script(tmp_path, TOKENISING, "?ab") == "10 [1, 2, 1]\n"
    assert run_script(tmp_path, TOKENISING, "?ab", "?ba") == "0 [1, 2, 1]\n10 [2, 1, 2]\n"


def test_a_tokenizer_that_draws_is_not_cached():
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(models.BPE({"a": 0, "aa": 1}, [("a", "a")], dropout=0.5))
    assert values(lambda: tokenizer.encode("a" * 200).ids) != values(lambda: tokenizer.encode("a" * 200).ids)
