import json
import shutil
import time
import timeit

import pytest
import safetensors.torch
import torch
import transformers

import sprat
from support import TESTS, run_python, tiny_llama

# Loading a tiny model first brings in all that is imported on first use. How much more of the
# libraries' code is then mapped depends on the page cache, so that is not counted.
PEAK = """
import re, sys, sprat, transformers
def status(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
def code():
    maps = open("/proc/self/smaps").read()
    return 1024 * sum(map(int, re.findall(r"\\.so[.\\d]*\\n(?:.*\\n)*?Rss:\\s*(\\d+)", maps)))
def from_pretrained(folder):
    kind = transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, quantization_config=sprat.SpratConfig())
load = {"load": sprat.load, "from_pretrained": from_pretrained}[sys.argv[1]]
load(sys.argv[2])
imports = status("VmRSS") - code()
model = load(sys.argv[3])
print(status("VmHWM") - code() - imports)
"""


def write_gptq(folder, blocks):
    """With shuffled groups, which take the most work."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=4096, num_hidden_layers=blocks, architectures=["LlamaForCausalLM"]
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    tensors = {}
    for name, parameter in model.named_parameters():
        if "_proj" not in name:
            tensors[name] = torch.ones(parameter.shape, dtype=torch.float16)
            continue
        (n, k), layer = parameter.shape, name.removesuffix("weight")
        tensors[f"{layer}qweight"] = torch.ones(k // 8, n, dtype=torch.int32)
        tensors[f"{layer}qzeros"] = torch.ones(k // 128, n // 8, dtype=torch.int32)
        tensors[f"{layer}scales"] = torch.ones(k // 128, n, dtype=torch.float16)
        tensors[f"{layer}g_idx"] = torch.randperm(k).int() // 128
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}
    document = config.to_dict() | {"dtype": "float16", "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(document))


@pytest.mark.subprocess
@pytest.mark.skipif(safetensors.__version__.startswith("0.7"), reason="it can only map files")
@pytest.mark.parametrize(
    ("loader", "writer", "blocks"),
    [("load", "sprat", 6), ("load", "gptq", 6), ("from_pretrained", "gptq", 85)],
)
def test_loading_takes_little_more_memory_than_the_checkpoint(loader, writer, blocks, tmp_path):
    write_gptq(folder := tmp_path / "gptq", blocks)
    if writer == "sprat":
        sprat.save(sprat.load(folder), folder := tmp_path / "sprat")
    tiny = TESTS / "models" / "fixtures" / "other_tools" / "gptq-v1-desc-act"
    peak = int(run_python("-c", PEAK, loader, tiny, folder).stdout)
    ratio = peak / (folder / "model.safetensors").stat().st_size
    print(f"{peak / 1e6:.0f} MB, {ratio:.3f} times the checkpoint")
    shutil.rmtree(tmp_path)
    assert 0.5 < ratio <= 1.3


def test_ten_times_the_blocks_take_about_ten_times_as_long(tmp_path):
    seconds = {}
    for blocks in (15, 150):
        sprat.save(sprat.quantize(tiny_llama(num_hidden_layers=blocks), "fp8"), tmp_path)
        timer = timeit.Timer(lambda: sprat.load(tmp_path), timer=time.process_time)
        seconds[blocks] = min(timer.repeat(repeat=2, number=1))
    print(seconds)
    assert seconds[150] < 15 * seconds[15]
