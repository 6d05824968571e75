"""A run of a weight's inputs, which holds exactly the weights that the whole did."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from sprat.formats.bits import pack_bits, unpack_bits
from sprat.formats.regrouping import fitting_group_size, regrouped_columns
from sprat.formats.scheme import UnsupportedError
from sprat.formats.sparsity import pack_positions, unpack_positions
from sprat.formats.spec import CODES, POSITIONS, SCALES, ZEROS, WeightSpec


def input_run_spec(whole: WeightSpec, start: int, length: int) -> WeightSpec:
    """Raises if a cut would fall where none can."""
    scheme = whole.scheme
    if length == whole.in_features:
        return whole
    # By the length too, so that all of a layer's equal shards are alike.
    step = math.gcd(start, length)
    if scheme.is_sparse and step % 4:
        raise UnsupportedError(f"runs of {step} inputs would cut a 2:4 weight's groups of four")
    if scheme.group_size:
        size = fitting_group_size(scheme, math.gcd(scheme.group_size, step))
        scheme = replace(scheme, group_size=size)
    return replace(whole, scheme=scheme, in_features=length)


def check_rotated_run(signs: torch.Tensor | None, k: int, start: int, length: int) -> None:
    width = 1 if signs is None else len(signs)
    if start % width or (length % width and start + length < k):
        raise UnsupportedError(f"a run of {length} would cut a block of {width} that is rotated")


def input_run(
    whole: WeightSpec, tensors: Mapping[str, torch.Tensor], start: int, spec: WeightSpec
) -> dict[str, torch.Tensor]:
    run, bits = dict(tensors), whole.scheme.element.bits
    first = start // 2 if whole.scheme.is_sparse else start
    codes = unpack_bits(run[CODES].flatten(1), bits, whole.row_codes)
    codes = pack_bits(codes.narrow(1, first, spec.row_codes), bits)
    run[CODES] = codes.reshape(spec.parts()[CODES].shape)
    columns = regrouped_columns(spec, whole.group_width, start).to(codes.device)
    for name in run.keys() & {SCALES, ZEROS}:
        run[name] = run[name][:, columns]
    if POSITIONS in run:
        kept = unpack_positions(run[POSITIONS], whole.row_codes // 2)
        run[POSITIONS] = pack_positions(kept.narrow(1, start // 4, spec.row_codes // 2))
    return run
