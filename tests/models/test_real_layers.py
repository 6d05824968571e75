import fnmatch

import pytest
import safetensors

import sprat
from sprat.formats.weight import quantize_weight
from support import Case, float_layer, normal_input, options_of


@pytest.mark.native
def test_real_weights_give_the_references_output(target, format, real_model_folder):
    """Each kind of layer, from the first block, a middle one or the last."""
    blocks = {"q": 0, "k": 11, "v": 29, "o": 0, "gate": 29, "up": 0, "down": 11}
    with safetensors.safe_open(real_model_folder / "model.safetensors", "pt") as file:
        names = [
            n
            for kind, block in blocks.items()
            for n in fnmatch.filter(file.keys(), f"*.{block}.*.{kind}_proj*")
        ]
        weights = [file.get_tensor(name).to(target.device, target.dtype) for name in names]
    assert len(weights) == 7
    for weight in weights:
        layer = sprat.Linear.from_linear(float_layer(weight), **options_of(format))
        case = Case(layer, quantize_weight(weight, layer._spec))
        for m in target.size((1, 19, 200), emulated=(19,)):
            case.check_close(normal_input(target, m, layer.in_features))
