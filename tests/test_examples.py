import re
import subprocess
import sys
from pathlib import Path

from helpers import run_ranks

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


def test_the_classifier_explains_a_device_that_is_not_there(tmp_path):
    assert example("train_classifier.py", "--device", "cuda:99").stderr.startswith(
        "error: device='cuda:99' is not there"
    )


def test_the_streaming_job_resumes_to_the_same_loss(tmp_path):
    for number in range(2):
        (tmp_path / f"{number}.txt").write_text(
            "".join(f"line {n} of file {number}\n" for n in range(300 + 90 * number))
        )

    def run(folder, steps):
        code = (EXAMPLES / "stream_and_resume.py").read_text()
        return run_ranks(tmp_path, code, tmp_path / "*.txt", tmp_path / folder, "--steps", steps)

    assert run("cut", 7).startswith("step 7, epoch 0")
    assert run("cut", 30) == run("whole", 30) != ""
