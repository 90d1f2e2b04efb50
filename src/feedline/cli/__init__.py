"""The `feedline` command. It exits with 0, or 1 on an error, 2 on wrong usage, and 3 if `check` finds faults."""

from __future__ import annotations

import contextlib
import enum
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from feedline.cli.report import Report

# Each command imports its own module, so that --help need not wait for Arrow and torch.
app = typer.Typer(
    help="Look at, check, time and convert training data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
cache = typer.Typer(help="The folder in which loaded and mapped tables are kept.", no_args_is_help=True)
app.add_typer(cache, name="cache")

Source = Annotated[str, typer.Argument(help="A file, a folder, a URL, or owner/name on the Hub.")]
Split = Annotated[str | None, typer.Option(help="Only this split.")]
Config = Annotated[str | None, typer.Option(help="The configuration, if there are several.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Format(enum.StrEnum):
    parquet = enum.auto()
    arrow = enum.auto()


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, ImportError, RuntimeError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


def _print(report: Report, as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(report.facts, indent=2, default=str, allow_nan=False))
        return
    for line in report.lines:  # Data must not reach the terminal as control codes.
        typer.echo("".join(each if each.isprintable() else repr(each)[1:-1] for each in line))


@app.command()
def info(
    source: Source,
    split: Split = None,
    config: Config = None,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to print.")] = 3,
    as_json: Json = False,
) -> None:
    """Print the splits, their columns and sizes, and the first rows."""
    from feedline.cli import looking

    with _one_line_errors():
        _print(looking.info(source, split, config, rows), as_json)


@app.command()
def show(
    source: Source,
    output: Annotated[Path, typer.Option("--output", "-o", help="The PNG file to write.")] = Path("sheet.png"),
    split: Split = None,
    config: Config = None,
    count: Annotated[int, typer.Option(min=1, max=1024, help="How many images.")] = 32,
    as_json: Json = False,
) -> None:
    """Draw a random sample of the images, with their labels."""
    from feedline.cli import looking

    with _one_line_errors():
        _print(looking.show(source, split, config, count, output), as_json)


@app.command()
def check(source: Source, split: Split = None, config: Config = None, as_json: Json = False) -> None:
    """Decode everything. List bad files, duplicates across splits, and the class balance. Exits with 3 on faults."""
    from feedline.cli import checking

    with _one_line_errors():
        _print(report := checking.check(source, split, config), as_json)
    if report.facts["bad"] or report.facts["duplicates"]:
        raise typer.Exit(3)


@app.command()
def bench(
    source: Source,
    split: Split = None,
    config: Config = None,
    batch_size: Annotated[int, typer.Option(min=1)] = 64,
    size: Annotated[int, typer.Option(min=1, help="The side to which images are cropped.")] = 224,
    seconds: Annotated[float, typer.Option(min=0, help="For each setting.")] = 2,
    as_json: Json = False,
) -> None:
    """Time our loader and torch's on this data, and suggest a number of workers."""
    from feedline.cli import timing

    with _one_line_errors():
        _print(timing.bench(source, split, config, batch_size, size, seconds), as_json)


@app.command()
def convert(
    source: Source,
    output: Annotated[Path, typer.Argument(help="The folder to write.")],
    to: Annotated[
        Format, typer.Option(help="Parquet opens with load_dataset, Arrow with load_from_disk.")
    ] = Format.parquet,
    split: Split = None,
    config: Config = None,
    shard_size: Annotated[str, typer.Option(help="The largest size of a file.")] = "500MB",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the shards that are there.")] = False,
    as_json: Json = False,
) -> None:
    """Write any source as shards, with its images and sounds inside."""
    from feedline.cli import converting

    with _one_line_errors():
        _print(converting.convert(source, split, config, output, to, shard_size, overwrite), as_json)


@cache.command("list")
def list_cache(as_json: Json = False) -> None:
    """Print each entry, with its size and when it was last used."""
    from feedline.cli import caching

    with _one_line_errors():
        _print(caching.listed(), as_json)


@cache.command()
def prune(
    days: Annotated[float, typer.Option(min=0, help="Keep what was used within this many days.")] = 30,
    as_json: Json = False,
) -> None:
    """Delete entries that have not been used for long. They are made again when they are needed."""
    from feedline.cli import caching

    with _one_line_errors():
        _print(caching.prune(days), as_json)
