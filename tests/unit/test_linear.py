import io

import pytest
import torch
from torch import nn

import sprat
from support import options_of


def layer_of(dtype=torch.bfloat16, **options):
    return sprat.Linear.from_linear(nn.Linear(200, 24, dtype=dtype), **options)


def test_state_dict_is_the_portable_form():
    assert {name: (t.dtype, *t.shape) for name, t in layer_of().state_dict().items()} == {
        "weight": (torch.uint8, 24, 100),
        "weight_scale": (torch.bfloat16, 24, 2),
        "weight_zero_point": (torch.uint8, 24, 2),
        "bias": (torch.bfloat16, 24),
    }


def test_casts_change_the_dtype_but_not_the_weight():
    layer = layer_of(torch.float16)
    exact = layer.dequantize(torch.float32)
    assert layer.bfloat16().weight.dtype == layer.bias.dtype == torch.bfloat16
    assert torch.equal(layer.float().dequantize(), exact)
    with pytest.raises(TypeError, match="not torch.float64"):
        layer.double()


def test_weight_is_free_to_inspect_right_to_use_and_read_only(monkeypatch):
    layer, x = layer_of(torch.float32), torch.randn(3, 200)
    torch.testing.assert_close(nn.functional.linear(x, layer.weight, layer.bias), layer(x))
    assert layer.weight.tolist() == layer.dequantize().tolist()
    for write in (lambda w: w.zero_(), lambda w: w.data.mul_(2), lambda w: w.__setitem__(0, 1)):
        with pytest.raises(RuntimeError, match="read-only"):
            write(layer.weight)
    monkeypatch.setattr(layer, "dequantize", None)
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((24, 200), torch.float32, "cpu")


def test_loading_keeps_the_scales_type_and_the_address():
    source, layer = layer_of(torch.float16), layer_of(torch.bfloat16)
    address = layer._packed.data_ptr()
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer.dequantize(torch.float32), source.dequantize(torch.float32))
    assert layer._packed.data_ptr() == address


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: s.pop("weight_scale"), "weight_scale must be given"),
        (
            lambda s: s.update(weight=torch.randn(24, 200)),
            r"weight must be torch.uint8 of shape \[24, 100\]",
        ),
        (lambda s: s.update(weight_scale=s["weight_scale"].float()), "float16 or bfloat16"),
        (lambda s: s["weight_scale"].fill_(torch.nan), "weight_scale holds NaN"),
        (lambda s: s["weight_zero_point"].fill_(16), "do not fit in 4 bits"),
    ],
)
def test_a_bad_state_dict_is_refused_and_the_weight_kept(change, words):
    layer, state = layer_of(), layer_of().state_dict()
    before = layer.dequantize()
    change(state)
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict(state, strict=False)
    assert torch.equal(layer.dequantize(), before)


@pytest.mark.parametrize(
    ("options", "name", "value", "words"),
    [
        ({"format": "fp8"}, "weight", 0xFF, "weight holds NaN"),
        ({"format": "fp8", "element": "e5m2"}, "weight", 0xFC, "weight holds NaN or infinity"),
        ({"format": "fp6"}, "weight_channel_scale", torch.inf, "weight_channel_scale holds NaN"),
        ({"format": "w4a8"}, "weight_scale", -128, "weight_scale holds -128"),
    ],
)
def test_numbers_that_no_quantizer_writes_are_refused(options, name, value, words):
    layer = layer_of(**options)
    state = layer.state_dict()
    state[name][3, 0] = value
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict(state)


def test_a_float_layer_refuses_codes(format):
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        nn.Linear(200, 24).load_state_dict(
            layer_of(**options_of(format)).state_dict(), strict=False
        )


def test_zero_points_are_never_dropped_in_silence():
    with pytest.raises(RuntimeError, match="weight_zero_point"):
        layer_of(zero_point=False).load_state_dict(layer_of().state_dict(), strict=False)


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_made_on_the_meta_device_can_be_filled(assign):
    source, x = layer_of(), torch.randn(2, 200).bfloat16()
    with torch.device("meta"):
        layer = layer_of()
    assert layer(x.to("meta")).shape == (2, 24)
    (layer if assign else layer.to_empty(device="cpu")).load_state_dict(
        source.state_dict(), assign=assign
    )
    assert torch.equal(layer(x), source(x))


def test_a_pickled_layer_opens_on_another_device(gpu):
    layer, file = layer_of().to(gpu), io.BytesIO()
    torch.save(layer, file)
    opened = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    assert torch.equal(opened.dequantize(), layer.dequantize().cpu())


@pytest.mark.compile
def test_compiled_code_follows_use_backend_and_has_gradients():
    layer, graphs = layer_of(torch.float32), []

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    x = torch.randn(3, 200)
    compiled = torch.compile(
        lambda x: layer(x.to(layer.weight.dtype)), fullgraph=True, backend=record
    )
    compiled(x)
    with sprat.use_backend("reference"):
        compiled(x)
    assert ["routed_linear" in code for code in graphs] == [False, True]

    trained = torch.compile(layer, fullgraph=True, backend="aot_eager")
    trained(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad, layer.dequantize().sum(0).expand(3, -1))
