"""Every pipe beside that of torchdata 0.9, the last release that had them.

pip install --no-deps --target old torchdata==0.9.0
[ONLY=PATTERN] PYTHONPATH=old python benchmarks/wide_pipes.py    # The pattern picks cases by their "title: name".
"""

import functools
import gzip
import operator
import tarfile
import tempfile
import zipfile
from pathlib import Path

import torchdata.datapipes.iter
import torchdata.datapipes.map
from harness import compare_calls, drain, summary

import feedline.datapipes

LIBRARIES = {"torchdata": torchdata.datapipes, "feedline": feedline.datapipes}
odd = functools.partial(operator.and_, 1)


def twice(number):
    return number, number


STEPS = {
    "map": lambda p: p.map(operator.neg),
    "filter": lambda p: p.filter(bool),
    "flatmap": lambda p: p.flatmap(twice),
    "map_batches": lambda p: p.map_batches(list, 32),
    "enumerate": lambda p: p.enumerate(),
    "shuffle": lambda p: p.shuffle(),
    "header, cycle": lambda p: p.header(len(p) // 2).cycle(2),
    "set_length, sharding_filter": lambda p: p.set_length(len(p)).sharding_filter(),
    "random_split": lambda p: p.random_split({"a": 0.8, "b": 0.2}, 0, target="a"),
    "batch, unbatch": lambda p: p.batch(32).unbatch(),
    "batch, collate": lambda p: p.batch(32).collate(),
    "groupby": lambda p: p.groupby(odd, group_size=8),
    "bucketbatch": lambda p: p.bucketbatch(32, sort_key=sorted),
    "max_token_bucketize": lambda p: p.map(str).max_token_bucketize(256),
    "concat": lambda p: p.concat(p),
    "fork, zip": lambda p: functools.reduce(lambda a, b: a.zip(b), p.fork(2)),
    "demux, mux": lambda p: functools.reduce(lambda a, b: a.mux(b), p.demux(2, odd)),
    "zip_with_iter": lambda p: p.zip_with_iter(type(p)(range(len(p))), abs),
    "prefetch": lambda p: p.prefetch(1000),
    "in_memory_cache": lambda p: p.in_memory_cache().cycle(2),
    "to_map_datapipe": lambda p: p.map(twice).to_map_datapipe().to_iter_datapipe(),
}
READERS = {
    "list_files, open_files, read_from_stream": lambda p: p.list_files("*.json").open_files("b").read_from_stream(),
    "the same by fsspec": lambda p: p.list_files_by_fsspec("*.json").open_files_by_fsspec("rb").read_from_stream(),
    "parse_json_files": lambda p: p.list_files("*.json").open_files().parse_json_files(),
    "readlines": lambda p: p.list_files("*.csv").open_files().readlines(),
    "parse_csv": lambda p: p.list_files("*.csv").open_files().parse_csv(),
    "parse_csv_as_dict": lambda p: p.list_files("*.csv").open_files().parse_csv_as_dict(),
    "decompress": lambda p: p.list_files("*.gz").open_files("b").decompress().readlines(),
    "load_from_tar, webdataset": lambda p: (
        p.list_files("*.tar").open_files("b").load_from_tar().read_from_stream().webdataset()
    ),
    "load_from_zip": lambda p: p.list_files("*.zip").open_files("b").load_from_zip().read_from_stream(),
}


def steps(count):
    calls = {
        name: lambda m, step=step: drain(step(m.iter.IterableWrapper(range(count)))) for name, step in STEPS.items()
    }
    calls["SampleMultiplexer"] = lambda m: drain(
        m.iter.SampleMultiplexer({m.iter.IterableWrapper(range(count)): weight for weight in (0.3, 0.7)}, seed=0)
    )
    calls["a map pipe"] = lambda m: drain(m.map.SequenceWrapper(range(count)).map(operator.neg).batch(4).shuffle())
    compare_calls(f"{count:,} integers", LIBRARIES, calls)


def readers(rows, files, folder):
    text = "path,label,score\n" + "".join(f"images/{n}.png,{n % 9},{n / 7}\n" for n in range(rows))
    (folder / "rows.csv").write_text(text)
    (folder / "rows.gz").write_bytes(gzip.compress(text.encode()))
    with tarfile.open(folder / "all.tar", "w") as tar, zipfile.ZipFile(folder / "all.zip", "w") as archive:
        for number in range(files):
            (path := folder / f"{number}.json").write_text(f'{{"label": {number}}}')
            tar.add(path, path.name)
            archive.write(path, path.name)
    calls = {
        name: lambda m, reader=reader: drain(reader(m.iter.IterableWrapper([str(folder)])))
        for name, reader in READERS.items()
    }
    compare_calls(f"{rows:,} rows or {files:,} files", LIBRARIES, calls)


if __name__ == "__main__":
    for items, files in ((100, 10), (100_000, 3000)):
        steps(items)
        with tempfile.TemporaryDirectory() as temporary:
            readers(items, files, Path(temporary))
    summary()
