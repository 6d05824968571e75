"""The copy of the recipe that goes to conda-forge."""

import hashlib
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
ANSWERS = "https://sprat.example\nhttps://sprat.example/sprat.tar.gz\nfirst-name 2026\n"


@pytest.fixture
def stage(tmp_path):
    clone = tmp_path / "clone"
    for folder in ("recipe", "tools"):
        shutil.copytree(ROOT / folder, clone / folder)
    git = ["git", "-C", clone, "-c", "user.name=tests", "-c", "user.email=tests@sprat.example"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    command = [sys.executable, clone / "tools/stage_recipe.py", "--out", tmp_path / "out"]
    return lambda answers: subprocess.run(command, input=answers, capture_output=True, text=True)


def test_it_has_the_answers_and_the_archives_hash_and_passes_the_linter(stage, tmp_path):
    assert stage(ANSWERS).returncode == 0
    folder, (archive,) = tmp_path / "out/recipes/sprat", (tmp_path / "out").glob("*.tar.gz")
    recipe = yaml.safe_load((folder / "recipe.yaml").read_text())
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    assert recipe["source"] == {"url": "https://sprat.example/sprat.tar.gz", "sha256": digest}
    assert recipe["about"]["homepage"] == "https://sprat.example"
    assert recipe["extra"]["recipe-maintainers"] == ["first-name", "2026"]
    with tarfile.open(archive) as files:
        assert f"sprat-{recipe['context']['version']}/recipe/build.sh" in files.getnames()
    shutil.copy(ROOT / "conda-forge.yml", folder.parent)
    subprocess.run(["conda-smithy", "lint", folder], check=True)
    assert "exists" in stage(ANSWERS).stderr


@pytest.mark.parametrize(
    ("answers", "words"), [("", "give --homepage"), ("sprat\n", "'sprat' is not an https address")]
)
def test_it_invents_nothing(stage, tmp_path, answers, words):
    assert words in stage(answers).stderr and not (tmp_path / "out").exists()


def test_changes_that_the_archive_would_lack_are_named(stage, tmp_path):
    (tmp_path / "clone/recipe/build.sh").write_text("")
    assert "recipe/build.sh" in stage(ANSWERS).stderr
