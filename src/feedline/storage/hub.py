"""A dataset repository on the Hugging Face Hub, at one commit."""

from __future__ import annotations

import re
from urllib.parse import unquote

from feedline.storage.files import DataFile
from feedline.storage.remote import Remote, Token

_URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert/\w+|pr/\d+)|[^/]+))?/?(.*)")


def parse_url(url: str) -> tuple[str, str | None, str]:
    """The repository, the revision and the path."""
    match = _URL.fullmatch(url)
    if match is None:
        raise ValueError(f"{url} is not like hf://datasets/owner/name[@revision]/path.")
    return match[1], match[2] and unquote(match[2]), match[3]


def list_repository(repo_id: str, revision: str | None, token: Token) -> dict[str, DataFile]:
    """Its files by path. The revision is resolved once, so a push that comes later changes nothing that is read."""
    import huggingface_hub as hub
    from huggingface_hub import errors, utils

    api = hub.HfApi(token=token)
    try:
        commit = api.dataset_info(repo_id, revision=revision).sha
    except errors.GatedRepoError:
        raise PermissionError(f"{repo_id} is gated. Accept its terms on the Hub, and log in or pass token=.") from None
    except errors.RepositoryNotFoundError:
        raise FileNotFoundError(
            f"{repo_id!r} is neither a local path nor a dataset on the Hub. If it is private, log in or pass token=."
        ) from None
    except errors.RevisionNotFoundError:
        refs = api.list_repo_refs(repo_id, repo_type="dataset")
        raise FileNotFoundError(
            f"{repo_id} has no revision {revision!r}. It has {[ref.name for ref in refs.branches + refs.tags]}."
        ) from None
    options = {"headers": utils.build_hf_headers(token=token)}
    files = {}
    for entry in api.list_repo_tree(repo_id, recursive=True, revision=commit, repo_type="dataset"):
        if isinstance(entry, hub.RepoFile):
            url = hub.hf_hub_url(repo_id, entry.path, repo_type="dataset", revision=commit)
            remote = Remote(url, entry.size, entry.blob_id, options, pinned=True)
            files[entry.path] = DataFile(f"hf://datasets/{repo_id}/{entry.path}", remote=remote)
    return dict(sorted(files.items()))
