"""A Ray cluster on this machine that can reach nothing else.

Left to itself, a head node asks three cloud metadata addresses where it runs. A provider named in its home folder
stops that, and a network namespace with only loopback keeps in the rest.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

_ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def can_isolate():
    return bool(shutil.which("unshare")) and subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode == 0


def run_isolated(command, **options):
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        settings |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "FEEDLINE_ISOLATED": "1"}
        return subprocess.run([*_ISOLATED, *map(str, command)], env=os.environ | settings, **options)


@contextlib.contextmanager
def cluster(cpus):
    """A head without CPUs, and a node for each number. Only for a process that `run_isolated` has started."""
    assert os.environ.get("FEEDLINE_ISOLATED")
    import ray
    from ray.cluster_utils import Cluster

    nodes = Cluster()
    try:
        for number, count in enumerate([0, *cpus]):
            head = {} if number else {"include_dashboard": False}
            nodes.add_node(num_cpus=count, object_store_memory=200 << 20, **head)
        ray.init(address=nodes.address, logging_level="ERROR")
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()
