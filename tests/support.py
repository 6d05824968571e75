"""Builders and comparisons that the tests share."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

import sprat
from sprat.formats.integer import dequantize_weight
from sprat.formats.nibbles import pack_nibbles
from sprat.formats.reference import reference_linear
from sprat.formats.stored import CODES, SCALES, ZEROS, StoredWeight, WeightSpec

TESTS = Path(__file__).parent

# Half a unit in the last place. For fp32 it is the drift of a long sum instead.
ROUNDING = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float32: 2.0**-19}

# (M, N, K) that reach every tile and schedule on an H100; unit/test_plans.py checks it.
# fmt: off
SCHEDULE_PROBLEMS = [
    (5, 232, 376), (5, 232, 1144), (5, 232, 2168), (5, 67816, 376),
    (13, 232, 376), (13, 232, 760), (13, 232, 1656), (13, 17128, 3064),
    (30, 232, 376), (30, 232, 760), (30, 232, 1144), (30, 17128, 1656),
    (30, 34536, 760), (45, 232, 376), (45, 17128, 1656), (93, 17128, 760),
    (125, 17128, 760), (157, 1128, 1656), (157, 3816, 4088), (157, 5096, 376),
    (157, 6376, 376), (157, 11496, 376), (157, 17128, 760), (189, 3816, 12280),
    (189, 25576, 1144), (253, 1128, 4088), (253, 3816, 16376), (253, 8936, 376),
    (509, 232, 376), (509, 232, 1144), (509, 1128, 376), (509, 1128, 4088),
    (509, 3816, 376), (509, 5096, 376), (509, 7656, 376), (509, 8936, 760),
    (509, 12776, 1656),
]
# fmt: on


@dataclass
class Case:
    """A layer, and the weight that it was packed from. The reference never sees the packed form."""

    layer: sprat.Linear
    stored: StoredWeight

    def expected(self, x):
        return reference_linear(x, self.stored, self.layer.bias)

    def check_exact(self, x):
        torch.testing.assert_close(run_poisoned(self.layer, x), self.expected(x), rtol=0, atol=0)

    def check_close(self, x):
        """Each output may be off by its own rounding, and by that of the weights to x's type.

        The weights' errors are independent, so they add in quadrature; 4 is over 6 deviations.
        """
        y, exact = run_poisoned(self.layer, x), self.expected(x.float())
        spread = (x.float().square() @ dequantize_weight(self.stored).square().T).sqrt()
        smallest = torch.finfo(x.dtype).smallest_normal
        allowed = ROUNDING[x.dtype] * (exact.abs() + 4 * spread + smallest)
        assert (y.shape, y.dtype) == (exact.shape, x.dtype)
        excess = ((y.float() - exact).abs() / allowed).nan_to_num(torch.inf)
        assert (excess <= 1).all(), f"an error is {excess.max():.2f} times what rounding explains"


def make_case(
    target,
    format,
    n,
    k,
    *,
    group_size=128,
    zero_point=True,
    bias=True,
    scale_dtype=None,
    exact=False,
):
    """Random codes. With `exact`, no product or sum of `integer_input` is ever rounded."""
    scale_dtype = scale_dtype or (
        torch.float16 if target.dtype == torch.float16 else torch.bfloat16
    )
    spec = WeightSpec(format, n, k, group_size, zero_point, scale_dtype)
    groups, codes = (n, spec.groups), 1 << spec.bits
    with target.device:
        sizes = 2.0 ** torch.randint(-6, -3, groups) if exact else 0.002 + 0.02 * torch.rand(groups)
        tensors = {
            CODES: pack_nibbles(torch.randint(codes, (n, k), dtype=torch.uint8)),
            SCALES: (sizes * (2 * torch.randint(2, groups) - 1)).to(scale_dtype),
        }
        if zero_point:
            tensors[ZEROS] = torch.randint(codes, groups, dtype=torch.uint8)
        offsets = torch.randint(-64, 64, (n,)) / 16 if exact else torch.randn(n)
    stored = StoredWeight(spec, tensors)
    return Case(
        sprat.Linear(stored, offsets.to(target.dtype) if bias else None, target.dtype), stored
    )


def integer_input(target, *shape):
    return torch.randint(-3, 4, shape, device=target.device).to(target.dtype)


def normal_input(target, *shape):
    return torch.randn(shape, device=target.device).to(target.dtype)


def run_poisoned(layer, x):
    """Leaves NaN in the memory that the output is about to get, so that a gap in it shows."""
    x.new_full((*x.shape[:-1], layer.out_features), torch.nan)
    return layer(x)


def float_layer(weight, bias=None):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight)
    linear.bias = None if bias is None else torch.nn.Parameter(bias)
    return linear


def tiny_llama(dtype=torch.bfloat16, **changes):
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
    settings = {**sizes, "num_attention_heads": 4, "num_key_value_heads": 2, **changes}
    config = transformers.LlamaConfig(**settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def logits_of(model):
    with torch.no_grad():
        return model(torch.arange(24, device=model.device).view(2, 12)).logits


def run_python(*arguments, check=True, **environment):
    """A fresh process, for whatever is decided once a process."""
    path = os.pathsep.join([str(TESTS), str(Path(sprat.__file__).parents[1])])
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
