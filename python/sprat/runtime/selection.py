"""Which back end holds a weight on a device, and which one runs a call."""

import functools
from dataclasses import dataclass

import torch

from sprat.formats.elements import FLOAT_ELEMENTS
from sprat.formats.spec import WeightSpec
from sprat.runtime.backends import (
    NATIVE_BACKENDS,
    REFERENCE,
    backend_names,
    check_before_use,
    status_on,
)


class GroupedSpec(WeightSpec):
    """Asks a back end for its grouped GEMM, which even a layer of one expert needs."""

    @staticmethod
    def of_stack(spec: WeightSpec) -> WeightSpec:
        return GroupedSpec(spec.scheme, spec.out_features, spec.in_features, spec.scale_dtype)

    def fields(self, experts: int = 2) -> tuple[int, ...]:
        return super().fields(experts)


@functools.cache
def refusal(name: str, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str:
    """Why a back end cannot multiply inputs of this type by this weight; empty if it can."""
    status = status_on(name, device)
    if not status.usable:
        return status.detail
    if name == REFERENCE:
        return ""
    element = int(FLOAT_ELEMENTS[dtype])
    cause = str(torch.ops.sprat.refusal(name, spec.fields(), element, device.index or 0))
    return cause or check_before_use(name, device)


def best_backend(spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str:
    able = (name for name in NATIVE_BACKENDS if not refusal(name, spec, device, dtype))
    return next(able, REFERENCE)


def home_backend(spec: WeightSpec, device: torch.device) -> str:
    """The one whose layout the weight is kept in: the fastest that takes it for any input type."""
    best = {best_backend(spec, device, dtype) for dtype in FLOAT_ELEMENTS}
    return next(name for name in backend_names() if name in best)


@functools.cache  # torch leaks each string that an operator returns.
def same_layout(first: str, second: str) -> bool:
    if REFERENCE in (first, second):
        return first == second
    return bool(torch.ops.sprat.layout(first) == torch.ops.sprat.layout(second))


def direct_routes(
    spec: WeightSpec, device: torch.device, home: str
) -> dict[tuple[str, torch.dtype], str]:
    """The native back end for each (forced back end or "", input type) that needs no repacking."""
    routes = {}
    for dtype in FLOAT_ELEMENTS:
        for forced in ["", *NATIVE_BACKENDS]:
            name = forced or best_backend(spec, device, dtype)
            usable = name != REFERENCE and not refusal(name, spec, device, dtype)
            if usable and same_layout(name, home):
                routes[forced, dtype] = name
    return routes


def refusals_on_device(spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str:
    names = [name for name, row in NATIVE_BACKENDS.items() if row.serves(device)]
    causes = [f"{name}: {refusal(name, spec, device, dtype)}" for name in names]
    return "; ".join(causes) or f"sprat has no back end for {device.type} devices"


def chosen_backend(spec: WeightSpec, device: torch.device, dtype: torch.dtype, forced: str) -> str:
    if not forced:
        return best_backend(spec, device, dtype)
    if cause := refusal(forced, spec, device, dtype):
        raise RuntimeError(f"the {forced} back end was forced, but cannot run this layer: {cause}")
    return forced


@dataclass(frozen=True)
class Explanation:
    """The back end that runs a layer, its kernel, and why each other back end does not."""

    backend: str
    kernel: str
    others: dict[str, str]

    def __str__(self) -> str:
        others = (f"  not {name}: {cause}" for name, cause in self.others.items())
        return "\n".join([f"{self.backend} ({self.kernel})", *others])


def explain_choice(
    spec: WeightSpec, device: torch.device, dtype: torch.dtype, forced: str
) -> Explanation:
    chosen = chosen_backend(spec, device, dtype, forced)
    passed_over = f"{chosen} is {'forced' if forced else 'faster'}"
    others = {
        name: refusal(name, spec, device, dtype) or passed_over
        for name in backend_names()
        if name != chosen
    }
    return Explanation(chosen, status_on(chosen, device).detail, others)
