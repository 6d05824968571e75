"""These test the packages in output/, from outside. `pixi run test-packages` runs them."""

import json
import os
from pathlib import Path

import pytest


class Channel:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.records = {
            self.folder / subdir / file: record
            for subdir in ("linux-64", "noarch")
            if (index := self.folder / subdir / "repodata.json").is_file()
            for file, record in json.loads(index.read_text())["packages.conda"].items()
        }

    def need(self, *variants):
        built = {
            r["build"].partition("_")[0] for r in self.records.values() if r["name"] == "sprat"
        }
        if missing := set(variants) - built:
            pytest.skip(f"needs `pixi run package` for {', '.join(sorted(missing))}")


@pytest.fixture(scope="session")
def channel():
    return Channel(os.environ.get("SPRAT_TEST_CHANNEL", Path(__file__).parents[2] / "output"))


@pytest.fixture(scope="session", autouse=True)
def site_certificates():
    """micromamba would trust its own environment's certificates alone, and so no site's mirror."""
    with pytest.MonkeyPatch.context() as patch:
        if "SSL_CERT_FILE" in os.environ and "MAMBA_SSL_VERIFY" not in os.environ:
            patch.setenv("MAMBA_SSL_VERIFY", os.environ["SSL_CERT_FILE"])
        yield
