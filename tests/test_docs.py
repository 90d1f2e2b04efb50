"""Every Python block of the README and the manual runs, in order within its page, and every link leads somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from ray_cluster import can_isolate, run_isolated

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNER = [sys.executable, ROOT / "tests" / "doc_pages.py"]


def test_the_code_runs(tmp_path, folder):
    pages = [page for page in PAGES if page.name != "scale.md"]
    done = subprocess.run([*RUNNER, folder, *pages], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"Ran {sum(page.read_text().count('```python') for page in pages)} blocks" in done.stdout


@pytest.mark.skipif(not can_isolate(), reason="needs a network namespace")
def test_the_code_for_clusters_runs(tmp_path, folder):
    done = run_isolated([*RUNNER, folder, ROOT / "docs" / "scale.md"], cwd=tmp_path, capture_output=True, text=True)
    assert "Ran 2 blocks" in done.stdout, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], path
