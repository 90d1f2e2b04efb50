"""How release 0.1 spelled the identity of each step. This is a saved format, so no text here may ever change.

That release took a digest of its display texts, and a digest cannot be converted. So the fields that it knew are still
spelled as they were, which keeps its states valid. New kinds and new fields need no entry here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from feedline.core.digest import digest

# The name of each reader's class, and its options with their defaults.
_READERS: dict[str, tuple[str, dict[str, object]]] = {
    "arrow": ("ArrowReader", {}),
    "csv": (
        "CsvReader",
        dict.fromkeys(["sep", "delimiter", "encoding"])
        | {"header": "infer", "names": None, "column_names": None, "usecols": None, "skiprows": 0, "decimal": None}
        | {"thousands": None, "quotechar": '"', "escapechar": None, "quoting": 0, "na_values": None}
        | {"text_columns": ()},
    ),
    "json": ("JsonReader", {"field": None, "encoding": None}),
    "parquet": ("ParquetReader", {"columns": None, "filters": None}),
    "text": ("TextReader", {"encoding": None, "keep_linebreaks": False, "sample_by": "line"}),
    "webdataset": ("WebDatasetReader", {}),
}


def _files(builder: str, options: Mapping[str, object], files: Sequence[object]) -> str:
    name, defaults = _READERS.get(builder, (builder, {}))
    spelled = ", ".join(f"{option}={value!r}" for option, value in (defaults | dict(sorted(options.items()))).items())
    return digest([f"{name}({spelled})", files])


def _source(shards: object, start: int, stop: int, step: int, shuffling: Sequence[object] | None) -> list[object]:
    return [shards, f"range({start}, {stop})" if step == 1 else f"range({start}, {stop}, {step})", shuffling]


def _mix(probabilities: Sequence[float] | None, seed: int | None, until_all: bool, restarts: bool) -> str:
    how = "in turn" if probabilities is None else f"by {list(probabilities)}, seed {seed}"
    return f"mix {how}, until {'all are' if until_all else 'one is'} exhausted{', restarting' * restarts}"


# For each kind, a function whose parameters are the fields that release 0.1 knew. One that is not set is None.
SPELLINGS: dict[str, Callable[..., object]] = {
    "files": _files,
    "table": lambda rows, files: digest([rows, files]),
    "generator": lambda name, shards, arguments: digest([f"the generator {name} in {shards} shards", arguments]),
    "blocks": lambda shards, blocks: [shards, blocks],
    "source": _source,
    "window": lambda size, seed: f"shuffle in windows of {size}, seed {seed}",
    "stride": lambda total: f"one row in {total}",
    "deal": lambda size, world: f"batches of {size} dealt to {world} ranks",
    "slice": lambda start, stop: f"skip {start}" if stop is None else f"take {stop}",
    "repeat": lambda times: "repeat without end" if times is None else f"repeat {times} times",
    "batch": lambda size: f"batch {size}",
    "concatenate": lambda: "concatenate",
    "zip": lambda: "zip",
    "mix": _mix,
    "columns": lambda change: f"columns: {change}",
    "map": lambda batch_size: "map" if batch_size is None else f"map in batches of {batch_size}",
    "filter": lambda: "filter",
    "pack": lambda length: f"pack to {length}",
    # The steps of pipes.
    "sequence": lambda probes: probes,
    "user_iterator": lambda name: f"{name}, called as written",
    "itemwise": lambda name: name,
    "stage": lambda ops: " > ".join(map(str, ops)),
    "call": lambda verb, function: f"{verb}({function})",
    "batch_op": lambda size: f"batch({size})",
    "max_token_bucketize": lambda limit: f"max_token_bucketize({limit})",
    "shuffle": lambda size: f"shuffle in windows of {size}",
    "pinned": lambda seed: f"in one order, by seed {seed}",
    "random_split": lambda part, weights: f"random_split, part {part} of {weights}",
    "fork": lambda branch, count: f"fork, branch {branch} of {count}",
    "demux": lambda branch, count: f"demux, branch {branch} of {count}",
    "prefetch": lambda ahead: f"prefetch({ahead})",
    "read_from_stream": lambda chunk: "read" if chunk is None else f"read in pieces of {chunk}",
    "readlines": lambda skip: f"read lines after {skip}",
    "parse_csv": lambda skip: f"parse CSV after {skip} lines",
    "parse_json_files": lambda: "parse JSON",
    "list_files": lambda: "list files",
    "open_files": lambda: "open files",
    "open_files_by_fsspec": lambda: "open by fsspec",
    "read_from_http": lambda: "read from HTTP",
    "load_from_tar": lambda: "load from tar",
    "load_from_zip": lambda: "load from zip",
    "look_up": lambda: "look up",
    "mux": lambda: "in turn",
    "collate": lambda: "collate",
    "decompress": lambda: "decompress",
    "enumerate": lambda: "enumerate",
    "flatten": lambda: "flatten",
    "fullsync": lambda: "fullsync",
    "in_memory_cache": lambda: "in_memory_cache",
    "sharding_filter": lambda: "sharding_filter",
    "unbatch": lambda: "unbatch",
    "webdataset": lambda: "webdataset",
}
