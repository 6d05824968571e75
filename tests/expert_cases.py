"""Layers of experts, routings for them, and their comparison with the reference."""

from dataclasses import dataclass

import torch

import sprat
from sprat.formats.experts import ExpertWeights
from sprat.formats.gating import Gating
from sprat.formats.reference import reference_experts
from support import ROUNDING, integer_input, make_case, multiplies_fp8

# With it and integer inputs, what comes between the GEMMs is exact.
RELU_GATE = Gating("relu", limit=1.5, up_offset=0.25)


@dataclass
class ExpertsCase:
    layer: sprat.Experts
    stored: ExpertWeights

    @staticmethod
    def of(stored, gating, dtype):
        return ExpertsCase(sprat.Experts(stored, gating, dtype), stored)

    def expected(self, x, ids, weights):
        return reference_experts(x, ids, weights, self.stored, self.layer._gating)

    def check(self, x, ids, weights=None, call=None):
        """Allows for the roundings of a token's largest term, and for Hopper's short FP8 sums."""
        weights = routing_weights(ids) if weights is None else weights
        x.new_full(x.shape, torch.nan)  # The output is about to get this memory.
        y, expected = (call or self.layer)(x, ids, weights), self.expected(x, ids, weights)
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        sizes = sum(
            self.expected(x, ids[:, [slot]], weights[:, [slot]]).abs().amax(1, keepdim=True)
            for slot in range(ids.shape[1])
        )
        is_short = x.is_cuda and multiplies_fp8(self.stored.down.spec.scheme)
        allowed = 3 * max(ROUNDING[x.dtype], 2.0**-9 * is_short) * sizes
        assert ((y - expected).abs() <= allowed).all(), (y - expected).abs().max()
        return y


def make_experts(target, scheme, experts, hidden, inner, gating=RELU_GATE, bias=True):
    def stack(n, k):
        # Rows repeat, out of step with every tile and every expert, to keep this quick.
        rows = make_case(target, scheme, 251, k, bias=False, exact=True).stored
        picks = torch.arange(experts * n, device=target.device).view(experts, n) % 251
        tensors = {name: tensor[picks] for name, tensor in rows.tensors.items()}
        weight = sprat.QuantizedWeight.from_tensors(
            tensors, (experts, n, k), rows.format, **rows.options
        )
        return weight, integer_input(target, experts, n) / 4 if bias else None

    (up, up_bias), (down, down_bias) = stack(inner << gating.has_gate, hidden), stack(hidden, inner)
    return ExpertsCase.of(ExpertWeights(up, down, up_bias, down_bias), gating, target.dtype)


def random_ids(target, tokens, experts, top_k):
    return torch.rand(tokens, experts, device=target.device).topk(top_k).indices


def routing_weights(ids):
    return torch.rand(ids.shape, device=ids.device) + 0.25
