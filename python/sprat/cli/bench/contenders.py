"""The layers that are timed."""

import copy
import functools

from torch import nn

import sprat
from sprat.cli.bench.peers import peers
from sprat.cli.bench.setting import Contender, Setting, copy_count
from sprat.cli.bench.timing import Layer
from sprat.formats.elements import dtype_name


def contenders(setting: Setting, backends: list[str], with_peers: bool) -> list[Contender]:
    """The float layer comes first: it is what the others are compared with."""
    found = [Contender(f"torch {dtype_name(setting.dtype)}", _float_copies)]
    found += peers(setting) if with_peers else []
    for backend in backends:
        if element := setting.scheme.input_element:
            prepare = functools.partial(sprat.ops.quantize_activations, element=element.label)
            copies = functools.partial(_sprat_gemm_copies, setting)
            found.append(Contender(f"sprat {backend}, GEMM alone", copies, backend, prepare))
        found.append(
            Contender(f"sprat {backend}", functools.partial(_sprat_copies, setting), backend)
        )
    return found


def _float_copies(linear: nn.Linear) -> list[Layer]:
    return [copy.deepcopy(linear) for _ in range(copy_count(linear, 8 * linear.weight.itemsize))]


def _sprat_copies(setting: Setting, linear: nn.Linear) -> list[Layer]:
    layer = sprat.Linear.from_linear(linear, **setting.options())
    bits = 8 * layer._packed.nbytes / linear.weight.numel()
    return [copy.deepcopy(layer) for _ in range(copy_count(linear, bits))]


def _sprat_gemm_copies(setting: Setting, linear: nn.Linear) -> list[Layer]:
    layers = _sprat_copies(setting, linear)
    return [functools.partial(sprat.ops.linear, layer=layer) for layer in layers]  # type: ignore[arg-type]
