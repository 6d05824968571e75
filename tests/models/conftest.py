import os
from pathlib import Path

import pytest

from sprat.checkpoints.folders import hub_answers
from sprat.cli.demo import DEFAULT_MODEL


@pytest.fixture(scope="session")
def real_model_folder():
    """SPRAT_TEST_MODEL names a local copy, for machines with no network."""
    import huggingface_hub

    if folder := os.environ.get("SPRAT_TEST_MODEL"):
        return Path(folder)
    files = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"]}
    try:
        offline = not hub_answers(DEFAULT_MODEL)
        return Path(
            huggingface_hub.snapshot_download(DEFAULT_MODEL, local_files_only=offline, **files)
        )
    except OSError as error:
        pytest.skip(f"cannot fetch {DEFAULT_MODEL}: {error}")
