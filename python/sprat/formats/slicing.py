"""Parts of a stored weight, which hold exactly the weights that it did."""

import math
from dataclasses import replace

from sprat.formats.bits import pack_bits, unpack_bits
from sprat.formats.regrouping import fitting_group_size, regrouped_columns
from sprat.formats.sparsity import pack_positions, unpack_positions
from sprat.formats.stored import CODES, POSITIONS, SCALES, ZEROS, StoredWeight, WeightSpec


def output_share(stored: StoredWeight, index: int, count: int) -> StoredWeight:
    spec = replace(stored.spec, out_features=stored.spec.out_features // count)
    return StoredWeight(spec, {name: t.chunk(count)[index] for name, t in stored.tensors.items()})


def input_share_spec(spec: WeightSpec, count: int) -> WeightSpec:
    """Of one of `count` equal runs of inputs. Raises if a cut would fall where none can."""
    scheme, inputs = spec.scheme, spec.in_features // count
    if count == 1:
        return spec
    if scheme.is_sparse and inputs % 4:
        raise ValueError(f"shares of {inputs} inputs would cut a 2:4 weight's groups of four")
    if scheme.group_size:
        size = fitting_group_size(scheme, math.gcd(scheme.group_size, inputs))
        scheme = replace(scheme, group_size=size)
    return replace(spec, scheme=scheme, in_features=inputs)


def input_share(stored: StoredWeight, index: int, count: int) -> StoredWeight:
    whole, tensors = stored.spec, dict(stored.tensors)
    spec, bits = input_share_spec(whole, count), whole.scheme.element.bits
    codes = unpack_bits(tensors[CODES].flatten(1), bits, whole.row_codes).chunk(count, 1)[index]
    tensors[CODES] = pack_bits(codes, bits).reshape(spec.parts()[CODES].shape)
    columns = regrouped_columns(spec, whole.group_width, index * spec.in_features)
    for name in tensors.keys() & {SCALES, ZEROS}:
        tensors[name] = tensors[name][:, columns.to(stored.device)]
    if POSITIONS in tensors:
        kept = unpack_positions(tensors[POSITIONS], whole.row_codes // 2)
        tensors[POSITIONS] = pack_positions(kept.chunk(count, 1)[index])
    return StoredWeight(spec, tensors)
