import pytest
import safetensors

import sprat
from sprat.formats.weight import quantize_weight
from support import Case, float_layer, normal_input, options_of


@pytest.mark.parametrize(
    "block", [0, *(pytest.param(block, marks=pytest.mark.native) for block in (11, 29))]
)
def test_real_weights_give_the_references_output(target, format, real_model_folder, block):
    with safetensors.safe_open(real_model_folder / "model.safetensors", "pt") as file:
        names = [name for name in file.keys() if f".layers.{block}." in name and "_proj" in name]  # noqa: SIM118
        weights = [file.get_tensor(name).to(target.device, target.dtype) for name in names]
    assert len(weights) == 7
    for weight in weights:
        layer = sprat.Linear.from_linear(float_layer(weight), **options_of(format))
        case = Case(layer, quantize_weight(weight, layer._spec))
        for m in target.size((1, 19, 200), emulated=(19,)):
            case.check_close(normal_input(target, m, layer.in_features))
