"""Small problems with known answers: for a back end's first use, and for `sprat selftest`."""

import functools
from dataclasses import dataclass

import torch

from sprat.formats.activations import activation_number
from sprat.formats.elements import FLOAT_ELEMENTS, SCALE_DTYPES, Element, dtype_name
from sprat.formats.experts import ExpertWeights
from sprat.formats.gating import Gating
from sprat.formats.reference import reference_experts, reference_linear
from sprat.formats.scheme import Scheme
from sprat.formats.spec import WeightSpec
from sprat.formats.table import FORMATS
from sprat.formats.weight import QuantizedWeight, quantize_weight
from sprat.runtime import native

# Of the size of an output's terms. Rounding explains half of it at most.
_ALLOWED = 2.0**-4


@dataclass(frozen=True)
class Trial:
    channels: int
    inputs: int
    batches: tuple[int, ...]
    activation: str | None = None
    experts: int = 1

    def fault(
        self, backend: str, device: torch.device, scheme: Scheme, dtype: torch.dtype
    ) -> str | None:
        """What went wrong: empty if nothing, and None if the back end does not take the layer."""
        spec = WeightSpec.of(
            scheme, self.channels, self.inputs, dtype if dtype in SCALE_DTYPES else torch.bfloat16
        )
        element = int(FLOAT_ELEMENTS[dtype])
        if torch.ops.sprat.refusal(backend, spec.fields(self.experts), element, device.index or 0):
            return None
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            weight, x = self._operands
            try:
                return self._compare(backend, device, quantize_weight(weight, spec), x.to(dtype))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                return f"failed ({error})"

    @functools.cached_property
    def _operands(self) -> list[torch.Tensor]:
        """Sizes change along each row, so that a scale from the wrong place shows."""
        generator = torch.Generator().manual_seed(0)
        shape = (self.channels + max(self.batches), self.inputs)
        sizes = 2.0 ** torch.randint(-3, 1, shape, generator=generator)
        rows = torch.randn(shape, generator=generator) * sizes[:, torch.arange(self.inputs) // 32]
        return [rows[: self.channels], rows[self.channels :]]

    def _compare(
        self, backend: str, device: torch.device, stored: QuantizedWeight, x: torch.Tensor
    ) -> str:
        fields, parts = stored.spec.fields(), list(stored.to(device).tensors.values())
        packed = native.call(torch.ops.sprat.pack, parts, backend, fields)
        unpacked = [torch.zeros_like(part) for part in parts]
        torch.ops.sprat.unpack(packed, unpacked, backend, fields)
        if not all(map(torch.equal, parts, unpacked)):
            return "lost part of the weight in packing"
        values = torch.empty(stored.shape, dtype=torch.float32, device=device)
        torch.ops.sprat.dequantize(packed, values, backend, fields)
        if not torch.equal(values.cpu(), stored.dequantize()):
            return "dequantized the weight wrongly"
        ids = torch.arange(self.channels - 1, -1, -7, device=device)
        rows = native.call(torch.ops.sprat.look_up, ids, packed, backend, fields, int(Element.FP32))
        if not torch.equal(rows, values[ids]):
            return "looked up the wrong rows"
        bias = torch.linspace(-4, 4, self.channels).to(x.dtype)
        expected = reference_linear(x, stored, bias, self.activation)
        terms = (x.float().square() @ stored.dequantize().square().T).sqrt() + bias.abs()
        settings = (packed, bias.to(device), backend, fields, activation_number(self.activation))
        for m in self.batches:
            y = native.call(torch.ops.sprat.linear, x[:m].to(device), *settings).cpu()
            if not ((y - expected[:m]).abs() <= _ALLOWED * terms[:m]).all():
                return f"gave a wrong answer for {m} tokens"
        return ""


@dataclass(frozen=True)
class ExpertsTrial(Trial):
    """The weight's rows are dealt to each expert's gate and up, and again to its down."""

    def _compare(
        self, backend: str, device: torch.device, stored: QuantizedWeight, x: torch.Tensor
    ) -> str:
        def stack(rows: int) -> QuantizedWeight:
            picks = torch.arange(self.experts * rows).view(self.experts, rows) % self.channels
            return QuantizedWeight.stack([*map(stored.select_outputs, picks)])

        weights = ExpertWeights(stack(2 * self.inputs), stack(self.inputs))
        # Nearly all is clamped, so that both sides quantize the second GEMM's inputs alike.
        gating = Gating("relu", limit=2.0**-4)
        ids = torch.arange(2 * len(x)).view(-1, 2) ** 2 % (self.experts + 2) - 1
        factors = torch.linspace(0.5, 1.5, ids.numel()).view(-1, 2)
        expected = reference_experts(x, ids, factors, weights, gating)
        fields = [weight.spec.fields(self.experts) for weight in (weights.up, weights.down)]
        up, down = (
            native.call(torch.ops.sprat.pack, [*weight.to(device).tensors.values()], backend, its)
            for weight, its in zip((weights.up, weights.down), fields, strict=True)
        )
        settings = (up, None, None, down, None, backend, *fields, *gating.numbers(), self.experts)
        for m in self.batches:
            routed = (tensor[:m].to(device) for tensor in (x, ids, factors))
            y = native.call(torch.ops.sprat.experts, *routed, *settings).cpu()
            if not (y - expected[:m]).norm() <= 2 * _ALLOWED * expected[:m].norm():
                return f"gave a wrong answer for {m} tokens of experts"
        return ""


def experts_trial() -> Trial:
    return ExpertsTrial(141, 136, (3, 50), experts=3)


def quick_trial() -> Trial:
    """Ragged, and more than one tile each way. It is long enough for K to be split."""
    return Trial(141, 556, (3, 131))


def wrong_answer(backend: str, device: torch.device) -> str:
    """Tries every format that the back end takes. Describes its first failure, if there is one."""
    trial = quick_trial()
    for name in FORMATS:
        for dtype in SCALE_DTYPES:
            if fault := trial.fault(backend, device, Scheme.of(name), dtype):
                return f"{name} in {dtype_name(dtype)} {fault}"
    for name in ("w4a16", "w8a8"):  # Routing differs only by the inputs' size.
        if fault := experts_trial().fault(backend, device, Scheme.of(name), torch.float16):
            return f"{name} {fault}"
    return ""
