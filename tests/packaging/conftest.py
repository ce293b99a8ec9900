import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# pytest shows a conftest's fixtures only to the tests below it.
_recipes = runpy.run_path(str(ROOT / "tests/recipes/conftest.py"))
tiny_model = _recipes["tiny_model"]
prompt_file = _recipes["prompt_file"]


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """A git repository that holds what a clone would if the working tree were committed now."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    folder = tmp_path_factory.mktemp("clone")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "--all"], ["commit", "--no-verify", "--message", "Snapshot"]):
        subprocess.run([*git, *step], cwd=folder, check=True, capture_output=True)
    return folder
