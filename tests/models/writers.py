"""Packs integers as other tools do, a field at a time, and writes whole models that way."""

import json
import re

import safetensors.torch
import torch

from sprat.nn.float_experts import FloatExperts


def words(fields, bits, places=None):
    """Along the last dimension. As sums, so that a field of -1 borrows from its neighbours."""
    count = 32 // bits
    padded = torch.nn.functional.pad(fields.long(), (0, -fields.shape[-1] % count))
    shifts = bits * torch.tensor(places or range(count))
    return (padded.unflatten(-1, (-1, count)) << shifts).sum(-1).int()


def running_words(fields, bits):
    """The same, but a field may run from one word into the next."""
    if 32 % bits == 0:
        return words(fields, bits)
    return words((fields[..., None] >> torch.arange(bits) & 1).flatten(-2), 1)


class Weight:
    def __init__(self, n, k, bits=4, group_size=64, shuffled=False):
        self.n, self.k, self.bits, self.group_size = n, k, bits, group_size
        self.groups = torch.arange(k) // (k if group_size == -1 else group_size)
        shape = (n, int(self.groups.max()) + 1)
        if shuffled:
            self.groups = self.groups[torch.randperm(k)]
        self.codes, self.zeros = (torch.randint(1 << bits, size) for size in ((n, k), shape))
        self.scales = torch.randn(shape).half()

    def values(self):
        return self.scales.float()[:, self.groups] * (self.codes - self.zeros[:, self.groups])

    def gptq(self, version, **more):
        tensors = {
            "qweight": running_words(self.codes, self.bits).T,
            "qzeros": running_words(self.zeros.T - (2 - version), self.bits),
            "scales": self.scales.T,
            "g_idx": self.groups.int(),
        }
        layout = {"checkpoint_format": "gptq" if version == 1 else "gptq_v2", "sym": False}
        return (
            "gptq",
            tensors,
            {"bits": self.bits, "group_size": self.group_size} | layout | more,
        )

    def awq(self):
        places = [[0, 2, 4, 6, 1, 3, 5, 7].index(column) for column in range(8)]
        tensors = {
            "qweight": words(self.codes.T, 4, places),
            "qzeros": words(self.zeros.T, 4, places),
            "scales": self.scales.T,
        }
        return "awq", tensors, {"group_size": self.group_size}

    def compressed(self, packed_zeros=True, words=running_words):
        signed = (self.zeros - (1 << self.bits - 1)).char()
        tensors = {
            "weight_packed": words(self.codes, self.bits),
            "weight_zero_point": words(self.zeros.T, self.bits).T if packed_zeros else signed,
            "weight_scale": self.scales,
            "weight_g_idx": self.groups.int(),
        }
        weights = {"num_bits": self.bits, "group_size": self.group_size, "symmetric": False}
        group = {"targets": ["Linear"], "weights": weights}
        return "compressed-tensors", tensors, {"config_groups": {"only": group}}


def packed(model, layout, widths=None, shuffled=False, symmetric=False):
    """Gives random codes to the modules that match, and returns all of a checkpoint's tensors.

    `widths` maps patterns to bits. The model is left with the values of the codes.
    """
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, module in model.named_modules():
        found = [bits for key, bits in (widths or {r"\.\d+\.": 4}).items() if re.search(key, name)]
        if found and isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            weight = Weight(*module.weight.shape, found[0], group_size=32, shuffled=shuffled)
            if symmetric:
                weight.zeros[:] = 1 << weight.bits - 1
            weight.scales /= 2 << found[0] + 1
            module.weight = torch.nn.Parameter(weight.values())
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{part}": tensor for part, tensor in layout(weight)[1].items()}
    return tensors


QWEN_NAMES, MIXTRAL_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


def with_packed_experts(tensors, model, layout, names=QWEN_NAMES, shuffled=False, edit=None):
    """As `packed` does, with a module for each expert. `edit` may change each one's weight."""
    for layer, module in model.named_modules():
        if not (floats := FloatExperts.of(module)):
            continue
        (ups, downs), rows = floats.weights, floats.up_rows
        tensors = {key: t for key, t in tensors.items() if not key.startswith(f"{layer}.")}
        parts = [(ups, rows[::2]), (ups, rows[1::2]), (downs, slice(None))]
        for expert in range(len(ups)):
            groups = {}  # A gate and its up have the same inputs, and so the same order.
            for name, (stack, its_rows), bias in zip(names, parts, (0, 0, 1), strict=True):
                weight = Weight(*stack[expert, its_rows].shape, group_size=32, shuffled=shuffled)
                weight.groups, weight.scales = (
                    groups.setdefault(bias, weight.groups),
                    weight.scales / 64,
                )
                edit and edit(expert, weight)
                stack.data[expert, its_rows] = weight.values().to(stack.dtype)
                saved = layout(weight)[1]
                if floats.biases[bias] is not None:
                    saved["bias"] = floats.biases[bias].data[expert, its_rows].clone()
                tensors |= {f"{layer}.{expert}.{name}.{part}": saved[part] for part in saved}
    return tensors


def mxfp4_experts(model):
    """All of a gpt-oss checkpoint's tensors. The model is left with the values of the codes."""
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, weight in model.named_parameters():
        if weight.dim() == 3:
            codes = torch.randint(16, weight.mT.shape).unflatten(-1, (-1, 32))
            scales = torch.randint(121, 124, codes.shape[:-1])
            values = torch.cat([sizes, -sizes])[codes] * 2.0 ** (scales[..., None] - 127)
            weight.data.copy_(values.flatten(-2).mT)
            del tensors[name]
            tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            tensors[f"{name}_scales"] = scales.byte()
    return tensors


def stacked_fp8_experts(model, block=None, flipped=False):
    """Likewise, as transformers names them. `flipped` saves the stacks transposed."""
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, weight in model.named_parameters():
        if weight.dim() == 3:
            codes = (64 * torch.randn(weight.shape)).to(torch.float8_e4m3fn)
            rows, columns = (torch.arange(size) // (block or size) for size in weight.shape[1:])
            scales = (1 + torch.rand(len(weight), rows[-1] + 1, columns[-1] + 1)) / 1024
            weight.data.copy_(codes.float() * scales[:, rows][:, :, columns])
            for key, stack in {name: codes, f"{name}_scale_inv": scales}.items():
                tensors[key] = stack.mT if flipped else stack
            if not block:
                tensors[f"{name}_activation_scale"] = torch.ones(len(weight))
    return tensors


def write(folder, model, tensors, settings, renames=None):
    for old, new in (renames or {}).items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "dtype": "float32"}
    config["quantization_config"] = settings
    (folder / "config.json").write_text(json.dumps(config, sort_keys=True))
