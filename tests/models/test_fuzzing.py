"""Seeded damage to checkpoints. SPRAT_TEST_CASES sets how many each gets."""

import copy
import json
import os
import random
import shutil

import pytest
import safetensors.torch
import torch

import sprat
from sprat.checkpoints.opening import open_checkpoint
from sprat.checkpoints.schemes.base import SavedLayer, split_key
from sprat.checkpoints.schemes.methods import scheme_of
from support import TESTS

FIXTURES = TESTS / "models" / "fixtures"
FOLDERS = [FIXTURES / "version-1", *sorted(p.parent for p in FIXTURES.glob("*/*/config.json"))]
ODD_VALUES = [None, True, 0, -1, 1, 3, 8, 64, 10**12, 0.5, float("nan"), "", "re:(", "int", "group"]
ODD_VALUES += [[], [[]], [1], ["Linear"], {}, {"a": None}, {"a": {}}]
ODD_DTYPES = [torch.float64, torch.float16, torch.int8, torch.uint8, torch.int32, torch.bool]


def places_in(value):
    keys = value if isinstance(value, dict) else range(len(value[:3]))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def damage_a_value(document, rng):
    owner, key = rng.choice(list(places_in(document)))
    if rng.random() < 0.2:
        del owner[key]
    else:
        owner[key] = copy.deepcopy(rng.choice(ODD_VALUES))


def damage_json(folder, rng):
    path = rng.choice([folder / "config.json", *sorted(folder.glob("*.json"))])
    document = json.loads(path.read_text())
    damage_a_value(rng.choice([document, document.get("quantization_config", document)]), rng)
    path.write_text(json.dumps(document))


def damage_a_tensor(folder, rng):
    path = rng.choice(sorted(folder.glob("model*.safetensors")))
    tensors = safetensors.torch.load(path.read_bytes())
    name = rng.choice(sorted(tensors))
    tensor = tensors.pop(name)
    noise = torch.randint(256, [tensor.nbytes], dtype=torch.uint8)
    tensors |= rng.choice(
        [
            {},
            {name: tensor.flatten()[: rng.choice([0, 1, -1])].clone()},
            {name: tensor.float().to(rng.choice(ODD_DTYPES))},
            {name: noise.view(tensor.dtype).view(tensor.shape)},
            {name: tensor, name.rpartition(".")[0] + rng.choice([".bias", ".compressed"]): noise},
        ]
    )
    safetensors.torch.save_file(tensors, path)


def damage_a_byte(folder, rng):
    path = rng.choice(sorted(folder.iterdir()))
    content = bytearray(path.read_bytes())
    content[rng.randrange(min(len(content), 2000))] = rng.choice(b'\x00\xff019"[{-')
    path.write_bytes(content)


@pytest.mark.filterwarnings("ignore:sprat")
@pytest.mark.parametrize("original", FOLDERS, ids=lambda folder: folder.name)
def test_a_damaged_checkpoint_loads_whole_or_is_refused(original, tmp_path):
    for case in range(int(os.environ.get("SPRAT_TEST_CASES", 6))):
        rng, folder = random.Random(f"{original.name} {case}"), tmp_path / str(case)
        shutil.copytree(original, folder)
        rng.choice([damage_json, damage_json, damage_a_tensor, damage_a_byte])(folder, rng)
        try:
            model = sprat.load(folder)
        except (FileNotFoundError, ValueError) as error:
            assert str(error).startswith(f"cannot load {folder}: ")
        else:
            assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
            for layer in model.modules():
                assert not isinstance(layer, sprat.Linear) or layer.dequantize().isfinite().all()
        shutil.rmtree(folder)


@pytest.mark.filterwarnings("ignore:sprat")
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_damaged_settings_are_refused_by_their_own_reader(folder):
    """Without `sprat.load`, which would make a ValueError of any crash. vLLM has no such net."""
    checkpoint, layers = open_checkpoint(folder), {}
    for key, tensor in checkpoint.tensors.items():
        name, part = split_key(key)
        layers.setdefault(name, {})[part] = tensor[...]
    name, module = next(
        (name, module)
        for name, module in sprat.load(folder).named_modules()
        if isinstance(module, sprat.Linear) and name in layers
    )
    layers[name].pop("bias", None)
    layer, refused = SavedLayer(layers[name], tuple(module.weight.shape), [name]), 0
    for case in range(20 * int(os.environ.get("SPRAT_TEST_CASES", 6))):
        rng, settings = random.Random(f"{folder.name} {case}"), copy.deepcopy(checkpoint.settings)
        damage_a_value(rng.choice(settings), rng)
        try:
            if (scheme := scheme_of(settings)).is_quantized(name, layer.tensors):
                assert scheme.decode(layer).weight.dequantize().isfinite().all()
        except ValueError:
            refused += 1
    assert refused
