"""Writes the recipe for conda-forge's staged-recipes, and the source archive that it builds."""

import argparse
import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_QUESTIONS = {
    "homepage": "The project's home page",
    "archive_url": "The address at which you will publish the archive",
    "maintainers": "The maintainers' names on GitHub, with spaces between",
}
_ADDRESS = r"https://[^\s/]+\S*"
_FORMS = {"homepage": _ADDRESS, "archive_url": _ADDRESS, "maintainers": r"[\w-]+( +[\w-]+)*"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist" / "staged-recipes")
    for name, question in _QUESTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", help=f"{question} (default: ask)")
    options = parser.parse_args()
    if options.out.exists():
        sys.exit(f"{options.out} exists; remove it, or give another --out")
    if changes := _git("status", "--porcelain", "--untracked-files=no").decode():
        sys.exit(f"the archive is of the last commit, and these have changed since:\n{changes}")
    homepage, url, maintainers = (_answer(name, getattr(options, name)) for name in _QUESTIONS)

    recipe = (ROOT / "recipe" / "recipe.yaml").read_text()
    name = "sprat-" + re.findall(r'^  version: "(.*)"', recipe, re.MULTILINE)[0]
    archive = _git("archive", "--format=tar.gz", f"--prefix={name}/", "HEAD")
    source = f"  url: {json.dumps(url)}\n  sha256: {hashlib.sha256(archive).hexdigest()}\n"
    listed = "".join(f"    - {json.dumps(maintainer)}\n" for maintainer in maintainers.split())
    recipe = _replaced(recipe, r"  path: \.\.\n", source)
    recipe = _replaced(recipe, r"  homepage: .*\n", f"  homepage: {json.dumps(homepage)}\n")
    recipe = _replaced(recipe, r"(?<=recipe-maintainers:\n)(    - .*\n)+", listed)

    (folder := options.out / "recipes" / "sprat").mkdir(parents=True)
    (folder / "recipe.yaml").write_text(recipe)
    for file in ("build.sh", "conda_build_config.yaml"):
        shutil.copy(ROOT / "recipe" / file, folder)
    (path := options.out / f"{name}.tar.gz").write_bytes(archive)
    print(f"Publish {path} as {url},\nand copy {folder} into a fork of staged-recipes.")


def _answer(name: str, given: str | None) -> str:
    try:
        answer = (input(f"{_QUESTIONS[name]}: ") if given is None else given).strip()
    except EOFError:
        sys.exit(f"\ngive --{name.replace('_', '-')}")
    if not re.fullmatch(_FORMS[name], answer):
        kind = "a list of names" if name == "maintainers" else "an https address"
        sys.exit(f"{answer!r} is not {kind}")
    return answer


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", "-C", ROOT, *arguments])


def _replaced(recipe: str, pattern: str, text: str) -> str:
    recipe, count = re.subn(pattern, lambda _: text, recipe)
    if count != 1:
        sys.exit(f"the recipe has {count} places like {pattern!r}, where it should have one")
    return recipe


if __name__ == "__main__":
    main()
