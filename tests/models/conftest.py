import os
from pathlib import Path

import pytest

from sprat.checkpoints.folders import hub_answers
from sprat.cli.demo import DEFAULT_MODEL

# By name, since a mirror of the Hub may serve files that it cannot list.
MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
]


@pytest.fixture(scope="session")
def real_model_folder():
    """SPRAT_TEST_MODEL names a local copy, for machines with no network."""
    import huggingface_hub

    if folder := os.environ.get("SPRAT_TEST_MODEL"):
        return Path(folder)
    try:
        offline = not hub_answers(DEFAULT_MODEL)
        paths = [
            huggingface_hub.hf_hub_download(DEFAULT_MODEL, name, local_files_only=offline)
            for name in MODEL_FILES
        ]
    except OSError as error:
        pytest.skip(f"cannot fetch {DEFAULT_MODEL}: {error}")
    return Path(paths[0]).parent
