"""`push_to_hub`: Parquet shards and the README, in the layout of `datasets` and in one commit."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from feedline.datasets._io import export
from feedline.datasets._io.cards import Card, describe_features, files_of
from feedline.datasets._io.disk import count_shards, stored_bytes
from feedline.datasets._io.splits import detect_splits
from feedline.datasets._table.table import Table
from feedline.storage import cache, hub
from feedline.storage.remote import Token
from feedline.storage.scratch import Scratch

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo


@dataclass
class Push:
    repo_id: str
    config_name: str = "default"
    set_default: bool | None = None
    data_dir: str | None = None
    commit_message: str | None = None
    commit_description: str | None = None
    private: bool | None = None
    token: Token = None
    revision: str | None = None
    create_pr: bool = False
    max_shard_size: str | int | None = None
    num_shards: int | Mapping[str, int] | None = None

    @property
    def folder(self) -> str:
        return self.data_dir or ("data" if self.config_name == "default" else self.config_name)

    def _check(self, splits: Mapping[str, Table]) -> None:
        if self.config_name == "data":
            raise ValueError('A configuration cannot be named "data", which is the folder of the default one.')
        if bad := [name for name in splits if not re.fullmatch(r"\w+(\.\w+)*", name)]:
            raise ValueError(f"{bad[0]!r} cannot name a split on the Hub. Use letters, digits and `_`.")
        if not splits or any(table.features != next(iter(splits.values())).features for table in splits.values()):
            raise ValueError(f"The splits must have the same features: { {n: t.features for n, t in splits.items()} }")

    def _update(self, card: Card, splits: Mapping[str, Table], existing: list[str]) -> None:
        """The sizes of the splits must be exact, since `datasets` checks them."""
        configs, infos = card.entries("configs"), card.entries("dataset_info")
        if not configs and (shards := [name for name in existing if re.match(r"data/[\w.]+-\d{5}-of-", name)]):
            configs["default"] = {"data_files": [{"split": s, "path": f"data/{s}-*"} for s in detect_splits(shards)]}
        config = configs.setdefault(self.config_name, {})
        info = infos.setdefault(self.config_name, {})
        listed = files_of(config) or {}
        paths = listed if isinstance(listed, dict) else {"train": listed}
        features = describe_features(next(iter(splits.values())).features)
        there, here = (
            {column["name"]: column for column in each} for each in (info.get("features", features), features)
        )
        if paths.keys() - splits.keys() and there != here:
            raise ValueError(f"The other splits on the Hub have the features {info['features']}, not {features}.")
        paths |= {name: f"{self.folder}/{name}-*" for name in splits}
        config["data_files"] = [{"split": name, "path": path} for name, path in paths.items()]
        sizes = {entry["name"]: entry for entry in info.get("splits", ())}
        sizes |= {
            name: {"name": name, "num_bytes": stored_bytes(t), "num_examples": len(t)} for name, t in splits.items()
        }
        for stale in ("splits", "dataset_size"):
            info.pop(stale, None)
        info["features"] = features
        if sizes.keys() == paths.keys():
            info |= {"splits": list(sizes.values()), "dataset_size": sum(e.get("num_bytes", 0) for e in sizes.values())}
        if self.set_default:
            for entry in configs.values():
                entry.pop("default", None)
            config["default"] = True
        for key, entries in (("configs", configs), ("dataset_info", infos)):
            card.data[key] = [{"config_name": name, **entry} for name, entry in entries.items()]

    def run(self, splits: Mapping[str, Table]) -> CommitInfo:
        import huggingface_hub

        self._check(splits)
        api = huggingface_hub.HfApi(token=self.token)
        repo = api.create_repo(self.repo_id, repo_type="dataset", private=self.private, exist_ok=True).repo_id
        where: dict[str, Any] = {"repo_type": "dataset", "revision": self.revision}
        before = api.dataset_info(repo)
        if self.private and not before.private:  # Creating a repository that exists changes nothing.
            raise ValueError(f"{repo} exists and is public. Make it private on the Hub, or push without private=True.")
        if self.revision and not self.revision.startswith("refs/pr/"):
            api.create_branch(repo, branch=self.revision, repo_type="dataset", exist_ok=True)
        parent = api.dataset_info(repo, revision=self.revision).sha if self.revision else before.sha
        existing = hub.list_repository(repo, parent, self.token)
        card = Card.parse(existing["README.md"].read().decode() if "README.md" in existing else "")
        self._update(card, splits, list(existing))

        scratch, added = Scratch(cache.cache_folder()), []
        for name, table in splits.items():
            wanted = self.num_shards.get(name) if isinstance(self.num_shards, Mapping) else self.num_shards
            for file in export.write_shards(
                table, scratch.path, name, count_shards(table, self.max_shard_size, wanted)
            ):
                added.append(huggingface_hub.CommitOperationAdd(f"{self.folder}/{file.name}", str(file)))
                api.preupload_lfs_files(repo, added[-1:], create_pr=self.create_pr, **where)
                if added[-1].path_or_fileobj == b"":  # It is uploaded, so the disk needs room for one shard only.
                    file.unlink()
        prefixes = tuple(f"{self.folder}/{name}-" for name in splits)
        new = {add.path_in_repo for add in added}
        stale = [
            huggingface_hub.CommitOperationDelete(path)
            for path in existing
            if path.startswith(prefixes) and path not in new
        ]
        kept = [
            f for path, f in existing.items() if path.startswith(f"{self.folder}/") and not path.startswith(prefixes)
        ]
        info = next(entry for entry in card.data["dataset_info"] if entry["config_name"] == self.config_name)
        info["download_size"] = sum(add.upload_info.size for add in added) + sum(
            f.remote.size for f in kept if f.remote
        )
        return api.create_commit(
            repo,
            [*added, *stale, huggingface_hub.CommitOperationAdd("README.md", str(card).encode())],
            commit_message=self.commit_message or "Upload dataset",
            commit_description=self.commit_description,
            create_pr=self.create_pr,
            parent_commit=parent,  # Someone else's push in between would otherwise be lost from the README.
            **where,
        )
