import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name, *args):
    return subprocess.run([sys.executable, EXAMPLES / name, *args], capture_output=True, text=True)


def test_the_classifier_learns_its_own_shapes():
    done = example("train_classifier.py")
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"accuracy: ([\d.]+)%", done.stdout)[1]) > 90
    assert "images/s" in done.stdout


def test_the_classifier_explains_an_empty_folder(tmp_path):
    done = example("train_classifier.py", tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith("error: Found no class folder")
