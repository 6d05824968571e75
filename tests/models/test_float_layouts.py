"""Seeded random layers in other tools' float layouts, and through export and back."""

import contextlib
import random

import torch

import sprat
from sprat.checkpoints.schemes.base import SavedLayer
from sprat.checkpoints.schemes.compressing import compressed
from sprat.checkpoints.schemes.methods import scheme_of
from sprat.formats.scheme import UnsupportedError
from sprat.formats.spec import INPUT_SCALE
from support import schemes_of


def read(settings, tensors, shape):
    return scheme_of([settings]).decode(SavedLayer(tensors, shape, ["a"])).weight


def test_fp8_in_blocks_of_any_shape_decodes_exactly():
    choose = random.Random(0).choice
    for _ in range(60):
        n, k = choose([1, 127, 128, 300]), choose([32, 100, 128, 576, 1031])
        block = [choose([1, 64, 128, 256]), choose([32, 64, 96, 128, 256])]
        rows, columns = torch.arange(n) // block[0], torch.arange(k) // block[1]
        codes = (64 * torch.randn(n, k)).to(torch.float8_e4m3fn)
        scales = torch.rand(rows[-1] + 1, columns[-1] + 1)
        scales = scales.to(choose([torch.float32, torch.bfloat16, torch.float8_e8m0fnu]))
        settings = {"quant_method": "fp8", "weight_block_size": block}
        weight = read(settings, {"weight": codes, "weight_scale_inv": scales}, (n, k))
        assert weight.format == ("fp8-block" if block[1] == 128 else "fp8a16")
        assert torch.equal(weight.dequantize(), codes.float() * scales.float()[rows][:, columns])


def test_what_is_exported_is_read_back_as_the_same_weight(format):
    draw, exported = random.Random(format), 0
    for _ in range(20):
        scheme = draw.choice(schemes_of(format))
        shape = draw.choice([1, 8, 32, 192]), draw.choice([32, 96, 128, 200, 576])
        prune = "magnitude" if scheme.is_sparse else None
        floats = torch.randn(shape) * 10 ** draw.uniform(-3, 1)
        weight = sprat.QuantizedWeight.from_float(floats, **scheme.options(), prune=prune)
        if format == "nvfp4":
            weight.tensors[INPUT_SCALE] = torch.tensor([0.25])
        parts = None
        with contextlib.suppress(UnsupportedError):
            parts, group = compressed(weight, torch.bfloat16)
        if parts:
            settings = {"config_groups": {"only": group | {"targets": ["Linear"]}}}
            again, exported = read(settings, parts, shape), exported + 1
            # NVFP4's overall scale is saved as its reciprocal.
            allowed = 2.0**-22 * ("nvfp4" in format)
            torch.testing.assert_close(
                again.dequantize(), weight.dequantize(), rtol=allowed, atol=0
            )
    assert bool(exported) == (format not in ("fp6", "mxfp6a16", "nf4", "w16a16-2:4"))
