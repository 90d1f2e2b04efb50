"""Temporary files are kept while their process lives, and found once it is dead."""

import os
import signal
import subprocess

from helpers import script

from feedline.cli import caching
from feedline.datasets import Dataset

JOB = """
    import sys
    from feedline.datasets import Dataset
    def rows():
        yield from ({"n": n} for n in range(5000))
        print("writing", flush=True)
        sys.stdin.read()
    Dataset.from_generator(rows)
"""


def temporary():
    return Dataset.from_generator(lambda: [{"n": 1}])


def age(folder):
    for path in folder.rglob("*"):
        os.utime(path, (0, 0))


def test_a_jobs_files_are_kept_while_it_runs_and_are_listed_and_pruned_once_it_is_killed(tmp_path, cache_folder):
    with subprocess.Popen(script(tmp_path, JOB), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        age(cache_folder)
        temporary()
        assert caching.listed().facts["entries"] == caching.prune(0).facts["deleted"] == []
        (file,) = cache_folder.rglob("*.arrow")
        job.send_signal(signal.SIGKILL)
    assert [entry["bytes"] for entry in caching.listed().facts["entries"]] == [file.stat().st_size]
    file.touch()
    caching.prune(30)
    assert not list((cache_folder / "scratch").iterdir())


def test_a_process_keeps_its_own_old_files_also_after_a_fork(cache_folder):
    kept = temporary()
    kept.map(lambda row: {"m": 1}, num_proc=2)
    age(cache_folder)
    temporary()
    caching.prune(0)
    assert os.path.exists(kept.cache_files[0]["filename"])


def test_another_hosts_files_go_only_by_their_age(cache_folder):
    (folder := cache_folder / "scratch" / "elsewhere@1").mkdir(parents=True)
    temporary()
    assert caching.prune(30).facts["deleted"] == []
    age(cache_folder)
    assert [entry["path"] for entry in caching.prune(30).facts["deleted"]] == [str(folder)]
