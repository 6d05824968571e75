"""The activation quantizer, and layers that are given its result."""

import pytest
import torch

import sprat
from sprat.formats.by_token import quantize_activations
from sprat.formats.elements import TOKEN_DTYPES, Element
from sprat.formats.scheme import Scheme
from support import VIEWS, integer_input, make_case, normal_input, schemes_of

each_element = pytest.mark.parametrize("element", TOKEN_DTYPES, ids=lambda element: element.label)
each_format = pytest.mark.formats(*(n for n in sprat.formats() if Scheme.of(n).input_element))


def check_quantizing(x, element):
    found, (values, scales) = (
        sprat.ops.quantize_activations(x, element.label),
        quantize_activations(x, element),
    )
    assert found.values.dtype == values.dtype
    assert torch.equal(found.values.view(torch.uint8), values.view(torch.uint8))
    torch.testing.assert_close(found.scales, scales, rtol=0, atol=0, equal_nan=True)


@each_element
def test_any_size_and_view_gives_the_references_bits(target, element):
    for m, k in [(1, 1), (3, 7), (2, 8), (5, 250), (1, 4096), (3, 28672), (2, 40001), (300, 1032)]:
        check_quantizing(normal_input(target, m, k), element)
    for view in VIEWS.values():
        check_quantizing(view(lambda *shape: normal_input(target, *shape), 200), element)


@each_element
def test_every_16_bit_number_under_many_scales(target, element):
    """Among them are all the ties, subnormals, both zeros, and tokens that are not finite."""
    dtype = torch.bfloat16 if target.dtype == torch.float32 else target.dtype
    sizes = torch.arange(1 << 15, device=target.device).short().view(dtype).to(target.dtype)
    both = torch.stack([sizes, -sizes], 1).flatten()
    check_quantizing(both.view(-1, 64), element)
    for largest in (element.largest, 1, 0.3, 1e-6):
        check_quantizing(both[both.abs() <= largest], element)


@each_format
def test_layers_can_share_one_quantization(target, format):
    for scheme in schemes_of(format, (128, None)):
        layer, x = make_case(target, scheme, 70, 320).layer, normal_input(target, 2, 9, 320)
        quantized = sprat.ops.quantize_activations(x, scheme.input_element.label)
        assert torch.equal(sprat.ops.linear(quantized, layer), layer(x))
        with sprat.use_backend("reference"):
            assert torch.equal(sprat.ops.linear(quantized, layer), layer(x))


@each_format
def test_quantized_views_give_what_a_contiguous_copy_gives(target, format):
    case = make_case(target, format, 72, 208, exact=True)
    element = case.stored.spec.scheme.input_element
    for view in VIEWS:
        values = VIEWS[view](
            lambda *shape: integer_input(target, *shape).to(TOKEN_DTYPES[element]), 208
        )
        scales = (1 + torch.rand(*values.shape[:-1], 2, device=target.device))[..., 1:]
        x = sprat.ops.QuantizedActivations(values, scales, element.label)
        y = sprat.ops.linear(x, case.layer.float(), dtype=target.dtype)
        with sprat.use_backend("reference"):
            torch.testing.assert_close(
                y, sprat.ops.linear(x, case.layer, dtype=target.dtype), rtol=0, atol=0
            )


@pytest.mark.native
@pytest.mark.compile
def test_a_shared_quantization_compiles_whole(backend):
    torch.compiler.reset()
    layers = [make_case(backend, name, 40, 200).layer for name in ("w8a8", "w4a8")]

    def both(x):
        quantized = sprat.ops.quantize_activations(x, "int8")
        return torch.cat([sprat.ops.linear(quantized, layer) for layer in layers], -1)

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    for m in (2, 7, 300):
        x = normal_input(backend, m, 200)
        assert torch.equal(compiled(x), both(x))
    for operator in (
        torch.ops.sprat.quantize_activations,
        torch.ops.sprat.routed_quantize_activations,
    ):
        arguments = (x, backend.backend, int(Element.INT8))
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}
