"""Small files that unpack to more than there is memory for, read under a cap that holding them would break."""

import gzip
import json
import struct
import tarfile
import zlib

from helpers import run_script

READER = """
    import json, resource, sys, psutil
    from PIL.Image import DecompressionBombError
    from feedline.datapipes.iter import IterableWrapper
    from feedline.datasets import load_dataset
    from feedline.storage import limits
    from feedline.vision.datasets import ImageFolder

    def table(kind, name, **options):
        for streaming in (False, True):
            files = f"{sys.argv[1]}/{name}"
            yield lambda: list(load_dataset(kind, data_files=files, split="train", streaming=streaming, **options))

    def pipe(name):
        return IterableWrapper([f"{sys.argv[1]}/{name}"]).open_files("b").decompress()

    list(load_dataset("csv", data_files=f"{sys.argv[1]}/good.csv", split="train"))
    limits.available_memory = lambda: 256 << 20
    cap = psutil.Process().memory_info().data + (1 << 30)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    cases = {
        "line": [*table("text", "line.gz"), *table("csv", "line.gz"), *table("json", "line.gz")],
        "piped line": [lambda: list(pipe("line.gz").readlines()), lambda: list(pipe("line.gz").parse_csv())],
        "whole": [
            *table("json", "lines.gz"),
            *table("text", "lines.gz", sample_by="document"),
            *table("text", "lines.gz", sample_by="paragraph"),
            *table("parquet", "lines.gz"),
            *table("webdataset", "shard.tar.gz"),
            lambda: list(pipe("lines.gz").parse_json_files()),
            lambda: list(pipe("lines.gz").read_from_stream()),
        ],
        "nesting": [*table("json", "deep.json"), *table("json", "deep.jsonl")],
        "piped nesting": [lambda: list(IterableWrapper([f"{sys.argv[1]}/deep.json"]).open_files().parse_json_files())],
        "pixels": [lambda: ImageFolder(f"{sys.argv[1]}/images")[0], *table("imagefolder", "images/a/0.png")],
    }

    def refusal(read):
        try:
            read()
        except (ValueError, DecompressionBombError) as error:
            return str(error)

    print(json.dumps({name: [refusal(read) for read in reads] for name, reads in cases.items()}))
"""


def bomb(path, start, unit):
    """2 GB, as gzip members of 16 MB."""
    path.write_bytes(gzip.compress(start) + gzip.compress(unit * ((16 << 20) // len(unit))) * 128)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def test_input_past_a_limit_is_refused_by_name(tmp_path):
    (tmp_path / "good.csv").write_text("a\n1\n")
    bomb(tmp_path / "line.gz", b"a", b"a")
    bomb(tmp_path / "lines.gz", b"[\n", b"1" * 1022 + b",\n")
    member = tarfile.TarInfo("0.txt")
    member.size = 2 << 30
    bomb(tmp_path / "shard.tar.gz", member.tobuf(), b"a")
    (tmp_path / "deep.json").write_text("[" * 200_000 + "]" * 200_000)
    (tmp_path / "deep.jsonl").write_text('{"a":' * 200_000 + "1" + "}" * 200_000 + "\n")
    (tmp_path / "images" / "a").mkdir(parents=True)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(1000))) + chunk(b"IEND", b"")
    (tmp_path / "images" / "a" / "0.png").write_bytes(png)

    expected = {"line": " MB", "whole": "64 MB", "nesting": "nested", "pixels": "pixels"}
    for case, refusals in json.loads(run_script(tmp_path, READER, tmp_path)).items():
        for refusal in refusals:
            assert str(tmp_path) in refusal and expected[case.split()[-1]] in refusal.replace(str(tmp_path), ""), (
                refusal
            )
