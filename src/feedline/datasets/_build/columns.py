"""Verbs that change columns. Those that they leave alone are not copied."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
from pyarrow import compute as pc

from feedline.core.names import Names
from feedline.datasets._build.writer import Build, is_caching_enabled, materialise
from feedline.datasets._formats.encoding import Block
from feedline.datasets._progress import progress_bar
from feedline.datasets._table.table import BLOCK_BYTES, ColumnData, Table, View, concatenate
from feedline.datasets.features import ArrayND, Audio, ClassLabel, Feature, Features, Image, List, Value, from_type, storage_type
from feedline.storage.types import is_number, is_text, widen


def rename(table: Table, mapping: Mapping[str, str]) -> Table:
    table.check(mapping)
    names = [mapping.get(name, name) for name in table.views]
    if len(set(names)) < len(names) or not all(names):
        raise ValueError(f"Column names must differ and must not be empty, but they would be {names}.")
    return Table(
        dict(zip(names, table.views.values(), strict=True)), dict(zip(names, table.features.values(), strict=True))
    )


def without(table: Table, names: Names) -> Table:
    removed = table.check(names)
    return table.only([name for name in table.views if name not in removed])


def flatten(table: Table, max_depth: int) -> Table:
    """Each field of a struct becomes a column named `struct.field`."""
    views, features = {}, {}
    for name, view in table.views.items():
        feature = table.features[name]
        inner = {name: (view, feature)}
        if isinstance(feature, Mapping) and max_depth > 1:
            stores = {key: ColumnData([(holder, (*path, key)) for holder, path in view.store.parts]) for key in feature}
            inner = {f"{name}.{key}": (View(stores[key], view.index), feature[key]) for key in feature}
        for flat, (part, kind) in inner.items():
            if flat in views:
                raise ValueError(f"Flattening would give two columns named {flat!r}.")
            views[flat], features[flat] = part, kind
    return table if list(views) == list(table.views) else flatten(Table(views, features), max_depth - 1)


def rewrite(
    table: Table, features: Features, description: str, in_memory: bool = False, reuse: bool | None = None
) -> Table:
    """The rows in order, under these features. A small table stays in memory, and a large one goes to the cache."""

    def blocks() -> Iterator[Block]:
        with progress_bar(description, len(table)) as bar:
            for rows in table.spans() if len(table) else [range(0)]:
                block = Block(table.arrow(rows), table.features, "the dataset", rows.start)
                yield block._replace(table=block.conform(features), features=features)
                bar.update(len(rows))

    in_memory = in_memory or table.row_bytes * len(table) < BLOCK_BYTES
    key = ["rewrite", table.fingerprint(), features.to_dict()] if is_caching_enabled() and not in_memory else None
    return materialise(lambda: Build(blocks()), key, in_memory=in_memory, reuse=reuse is not False)[0]


def _holds_the_same(old: Feature, new: Feature) -> bool:
    return old == new or (isinstance(new, Value | Image | Audio) and storage_type(old) == storage_type(new))


def cast_table(table: Table, features: Features, in_memory: bool = False, reuse: bool | None = None) -> Table:
    if set(features) != set(table.views):
        raise ValueError(f"The features {list(features)} must name exactly the columns {list(table.views)}.")
    changed = [name for name in features if not _holds_the_same(table.features[name], features[name])]
    if changed:
        wanted = Features({name: features[name] for name in changed})
        table = table.updated(rewrite(table.only(changed), wanted, "Cast", in_memory, reuse))
    return Table({name: table.views[name] for name in features}, features)


def _may_hold(old: Feature, new: Feature) -> bool:
    """Whether a cast from `new` back to `old` either keeps what each value means or fails."""
    if old == new or new == Value("null"):
        return True
    if isinstance(old, List | ArrayND) and isinstance(new, List):
        return _may_hold((old.as_lists() if isinstance(old, ArrayND) else old).feature, new.feature)
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return old.keys() == new.keys() and all(_may_hold(old[name], new[name]) for name in old)
    kinds = storage_type(old), storage_type(new)
    if isinstance(old, ClassLabel) and is_text(kinds[1]):
        return True
    # Arrow does not check whether an integer fits 16 bits of float.
    return kinds[0] != pa.float16() and all(is_number(kind) or pa.types.is_boolean(kind) for kind in kinds)


def keep_features(table: Table, before: Features) -> Table:
    """Each column gets back the feature that it had, if that holds all of it: 3 among floats, or a class's name."""
    for name, feature in table.features.items():
        if before.get(name, feature) != feature and _may_hold(before[name], feature):
            with contextlib.suppress(ValueError):
                table = table.updated(rewrite(table.only([name]), Features({name: before[name]}), "Cast"))
    return table


def common_features(all_features: Sequence[Features]) -> Features:
    """Plain types are widened. Classes must agree, since their numbers would mean different things."""
    common = Features()
    for number, features in enumerate(all_features):
        for name, feature in features.items():
            known = common.get(name, feature)
            kinds = storage_type(known), storage_type(feature)
            if known == feature or any(map(pa.types.is_null, kinds)):
                common[name] = feature if pa.types.is_null(kinds[0]) else known
            elif (known, feature) == tuple(map(from_type, kinds)) and (kind := widen(*kinds)) is not None:
                common[name] = from_type(kind)
            else:
                raise ValueError(
                    f"The column {name!r} is {feature} in dataset {number}, but {known} before it. Cast one of them."
                )
    return common


def conformed(table: Table, features: Features) -> Table:
    """The table under these features. A column that it lacks is filled with nulls."""
    missing = Features({name: from_type(pa.null()) for name in features if name not in table.views})
    return cast_table(
        table.updated(Table.in_memory(pa.table({name: pa.nulls(len(table)) for name in missing}), missing)), features
    )


def side_by_side(tables: Sequence[Table]) -> Table:
    names = [name for table in tables for name in table.views]
    if len(set(names)) < len(names) or len(set(map(len, tables))) > 1:
        raise ValueError(
            f"Side by side, datasets need different columns and equal lengths: {names}, {list(map(len, tables))}."
        )
    return Table(
        {n: v for t in tables for n, v in t.views.items()}, {n: f for t in tables for n, f in t.features.items()}
    )


def end_to_end(tables: Sequence[Table]) -> Table:
    features = common_features([table.features for table in tables])
    return concatenate([conformed(table, features) for table in tables])


def unique(table: Table, name: str) -> pa.Array:
    """In the order in which the values first appear."""
    view = table.views[table.check(name)[0]]
    if isinstance(view.index, range):
        return view.column().unique()
    spans = table.only([name]).spans()  # Other rows are copied, so only some at a time.
    return pa.chunked_array([view.column(rows).unique() for rows in spans], view.store.data.type).unique()


def encode_classes(table: Table, name: str, include_nulls: bool, names: Sequence[str] | None) -> Table:
    if not isinstance(table.features[table.check(name)[0]], Value):
        raise ValueError(
            f"Only a column of plain values can be made into classes, and {name!r} is {table.features[name]}."
        )
    values = unique(table, name)
    labels = [None if value is None and not include_nulls else str(value) for value in values.to_pylist()]
    feature = ClassLabel(names=names or sorted({label for label in labels if label is not None}))
    numbers = pa.array([None if label is None else feature.str2int(label) for label in labels], pa.int64())
    found = [
        numbers.take(pc.index_in(chunk, values))
        for rows in table.only([name]).spans()
        for chunk in table.views[name].take(rows)
    ]
    return table.updated(
        Table.in_memory(pa.table({name: pa.chunked_array(found, pa.int64())}), Features({name: feature}))
    )
