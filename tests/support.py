"""Builders and comparisons that the tests share."""

import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import sprat
from sprat.formats import narrow, sparsity, value_tables
from sprat.formats.bits import pack_bits
from sprat.formats.elements import FLOAT_DTYPES, FP8, TOKEN_DTYPES, Element
from sprat.formats.reference import reference_linear
from sprat.formats.scheme import Scheme
from sprat.formats.spec import CHANNEL_SCALES, CODES, POSITIONS, SCALES, ZEROS, WeightSpec
from sprat.formats.weight import QuantizedWeight
from sprat.runtime.backends import NATIVE_BACKENDS, forcing
from sprat.runtime.slabs import may_take_slabs, suits_slabs

TESTS = Path(__file__).parent

# Half a unit in the last place. For fp32 it is the drift of a long sum instead.
ROUNDING = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float32: 2.0**-19}


# Ways to lay out an input, given a maker of tensors and K.
VIEWS = {
    "column slice": lambda make, k: make(9, k + 24)[:, 8 : k + 8],
    "unaligned column slice": lambda make, k: make(9, k + 5)[:, 3 : k + 3],
    "transpose": lambda make, k: make(k, 9).T,
    "odd storage offset": lambda make, k: make(9 * k + 1)[1:].view(9, k),
    "every other column": lambda make, k: make(9, 2 * k)[:, ::2],
    "one row repeated": lambda make, k: make(1, k).expand(9, k),
    "overlapping rows": lambda make, k: make(k + 64).unfold(0, k, 8),
    "1-D": lambda make, k: make(k),
    "last token of each sequence": lambda make, k: make(3, 5, k)[:, -1:],
    "3-D, uneven rows": lambda make, k: make(3, 5, k)[:, :2],
    "4-D, permuted": lambda make, k: make(2, 3, 4, k).permute(2, 0, 1, 3),
    "empty 3-D": lambda make, k: make(2, 0, k),
}


@contextlib.contextmanager
def as_fastest(backend):
    """Adds a back end that only tests have, ahead of all others."""
    others = dict(NATIVE_BACKENDS)
    NATIVE_BACKENDS.clear()
    NATIVE_BACKENDS.update({backend.name: backend} | others)
    try:
        yield
    finally:
        del NATIVE_BACKENDS[backend.name]


def schemes_of(format, group_sizes=None):
    """Every combination of a format's options; of its group sizes, only these, if it has any."""
    every = Scheme.every(format)
    return [s for s in every if s.group_size in (group_sizes or [s.group_size])] or every


def multiplies_fp8(scheme):
    return scheme.input_element in FP8 or scheme.input_block_scale == Element.FP32


def scheme_id(scheme):
    options = scheme.options()
    group, zeros = options.pop("group_size"), options.pop("zero_point")
    return "-".join([*options.values(), *[f"g{group}"] * bool(group), *["zeros"] * zeros])


@dataclass
class Case:
    """A layer, and the weight that it was packed from. The reference never sees the packed form."""

    layer: sprat.Linear
    stored: QuantizedWeight

    @staticmethod
    def of(stored, dtype, bias=None, activation=None):
        return Case(sprat.Linear(stored, bias, dtype, activation), stored)

    def expected(self, x):
        return reference_linear(x, self.stored, self.layer.bias, self.layer._activation).to(x.dtype)

    def check_exact(self, x):
        torch.testing.assert_close(run_poisoned(self.layer, x), self.expected(x), rtol=0, atol=0)

    def check_close(self, x):
        """Each output may be off by its own rounding, and by errors in each of its products.

        Those are independent, so they add in quadrature; 4 is over 6 deviations. They come from
        rounding weights to x's type, from Hopper's short FP8 sums, or else from fp32.
        """
        y, exact = run_poisoned(self.layer, x), self.expected(x.float())
        scheme = self.stored.spec.scheme
        exact_weights = any([scheme.has_channel_scales, scheme.block_scale, multiplies_fp8(scheme)])
        if forcing.backend in NATIVE_BACKENDS and may_take_slabs(forcing.backend, x):
            exact_weights &= not suits_slabs(self.stored.spec)  # A slab is of x's type.
        of_product = ROUNDING[torch.float32 if exact_weights else x.dtype]
        if x.is_cuda and (
            multiplies_fp8(scheme) or (exact_weights and not scheme.element.is_integral)
        ):
            # Tensor cores truncate where a CPU rounds, so their sums drift further.
            of_product = 2.0**-8 if multiplies_fp8(scheme) else 2.0**-14
        spread = (x.float().square() @ self.stored.dequantize().square().T).sqrt()
        smallest = torch.finfo(x.dtype).smallest_normal
        allowed = ROUNDING[x.dtype] * (exact.abs() + smallest) + 4 * of_product * spread
        assert (y.shape, y.dtype) == (exact.shape, x.dtype)
        excess = ((y.float() - exact).abs() / allowed).nan_to_num(torch.inf)
        assert (excess <= 1).all(), f"an error is {excess.max():.2f} times what rounding explains"


def make_case(target, scheme, n, k, *, bias=True, activation=None, scale_dtype=None, exact=False):
    """Random codes of a scheme, or of a format's default one.

    With `exact`, no product or sum of `integer_input` is ever rounded.
    """
    scheme = Scheme.of(scheme) if isinstance(scheme, str) else scheme
    usual = torch.float16 if target.dtype == torch.float16 else torch.bfloat16
    spec = WeightSpec.of(scheme, n, k, scale_dtype or usual)
    with target.device:
        offsets = torch.randint(-64, 64, (n,)) / 16 if exact else torch.randn(n)
        stored = stored_weight(spec, _random_codes(spec, exact), exact)
    return Case.of(stored, target.dtype, offsets.to(target.dtype) if bias else None, activation)


def _random_codes(spec, exact):
    element, shape = spec.scheme.element, (spec.out_features, spec.row_codes)
    if element.bits == 16:
        values = torch.randint(-64, 65, shape) / 256 if exact else torch.randn(shape) / 8
        return values.to(FLOAT_DTYPES[element]).view(torch.int16)
    if element.has_value_table and exact:  # Only these of its values have few bits.
        return value_tables.encode(torch.randint(-1, 2, shape).float(), element)
    if element not in FP8:
        return torch.randint(1 << element.bits, shape, dtype=torch.uint8)
    # FP8's codes span too much to be drawn evenly.
    return narrow.encode(
        torch.randint(-3, 4, shape).float() if exact else 4 * torch.randn(shape), element
    )


def stored_weight(spec, codes, exact=False):
    """These codes, with random positions, and scales that make weights of about 0.1."""
    scheme, parts = spec.scheme, spec.parts()
    tensors = {CODES: pack_bits(codes, scheme.element.bits).reshape(parts[CODES].shape)}
    if scheme.is_sparse:
        kept = sparsity.top_two(torch.rand(spec.out_features, spec.row_codes // 2, 4))
        tensors[POSITIONS] = sparsity.pack_positions(kept)
    if scheme.element.bits == 16:
        return QuantizedWeight(spec, tensors)
    if scheme.block_scale == Element.E8M0:
        tensors[SCALES] = torch.randint(121, 124, parts[SCALES].shape, dtype=torch.uint8)
        return QuantizedWeight(spec, tensors)
    if scheme.block_scale:
        tensors[SCALES] = narrow.encode(torch.randint(1, 8, parts[SCALES].shape) / 4, Element.E4M3)
    name = SCALES if scheme.group_scale in FLOAT_DTYPES else CHANNEL_SCALES
    shape, dtype = parts[name]
    sizes = 2.0 ** torch.randint(-6, -3, shape) if exact else 0.002 + 0.02 * torch.rand(shape)
    if scheme.element == Element.INT8 or scheme.is_two_level:
        sizes /= 16
    tensors[name] = (sizes * (2 * torch.randint(2, shape) - 1)).to(dtype)
    if scheme.is_two_level:
        tensors[SCALES] = torch.randint(-127, 128, parts[SCALES].shape, dtype=torch.int8)
    if scheme.zero_point:
        tensors[ZEROS] = torch.randint(1 << scheme.element.bits, shape, dtype=torch.uint8)
    return QuantizedWeight(spec, tensors)


def finite_codes(element):
    if element.bits == 16:
        codes = torch.arange(1 << 16).short()
        return codes[codes.view(FLOAT_DTYPES[element]).isfinite()]
    codes = torch.arange(1 << element.bits).to(torch.uint8)
    return codes[codes.view(TOKEN_DTYPES[element]).float().isfinite()] if element in FP8 else codes


def rows_of(stored, channels):
    """The weight that has these of another's channels."""
    spec = replace(stored.spec, out_features=len(channels))
    return QuantizedWeight(spec, {name: t[channels] for name, t in stored.tensors.items()})


def integer_input(target, *shape):
    return (torch.randint(-2, 3, shape, device=target.device) * target.input_unit).to(target.dtype)


def normal_input(target, *shape):
    return torch.randn(shape, device=target.device).to(target.dtype)


def run_poisoned(layer, x):
    """Leaves NaN in the memory that the output is about to get, so that a gap in it shows."""
    x.new_full((*x.shape[:-1], layer.out_features), torch.nan)
    return layer(x)


def options_of(scheme):
    """For `from_linear` and `quantize`, on a weight that may be dense."""
    scheme = Scheme.of(scheme) if isinstance(scheme, str) else scheme
    return scheme.options() | {"prune": "magnitude" if scheme.is_sparse else None}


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


def tiny_gpt2():
    import transformers

    config = transformers.GPT2Config(vocab_size=64, n_embd=40, n_layer=1, n_head=4, n_positions=16)
    return transformers.GPT2LMHeadModel(config).eval()


def relative_error(result, expected):
    return float((result.float().cpu() - expected.float().cpu()).norm() / expected.float().norm())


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


def run_distributed(script, processes, **environment):
    """Under torchrun, on the loopback interface."""
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    count = f"--nproc-per-node={processes}"
    return run_python(*launch, count, script, GLOO_SOCKET_IFNAME="lo", **environment)
