"""Each page's `python` blocks run in order, in one folder, and its links lead somewhere."""

import re

import pytest
import torch
import transformers

from sprat.cli.demo import DEFAULT_MODEL
from support import TESTS, run_distributed, tiny_llama

PAGES = sorted([*TESTS.parent.glob("*.md"), *TESTS.parent.glob("docs/*.md")])


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def small_model(real_model_folder, tmp_path_factory):
    """The demo model's tokenizer and heads, on far fewer weights."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model_folder)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 288, "intermediate_size": 96, "vocab_size": len(tokenizer)}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    tiny_llama(**sizes, **heads).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("page", [*filter(examples_in, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, small_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in examples_in(page):
        script = tmp_path / "example.py"
        script.write_text(example.replace(DEFAULT_MODEL, str(small_model)))
        if "WORLD_SIZE" in example:
            gpus = {"CUDA_VISIBLE_DEVICES": ""} if torch.cuda.device_count() < 3 else {}
            assert run_distributed(script, 3, **gpus).stdout.count("tensor(") == 3
        else:
            exec(compile(script.read_text(), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
