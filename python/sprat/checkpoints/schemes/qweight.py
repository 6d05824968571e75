"""GPTQ, AWQ and auto-round, which pack integers in the int32 words of a `qweight`."""

import functools
import re
from collections.abc import Callable

import torch

from sprat.checkpoints.schemes import integers
from sprat.checkpoints.schemes.base import FLOATS, CheckpointScheme, Decoded, SavedLayer
from sprat.checkpoints.schemes.integers import fields_of, words_for
from sprat.checkpoints.schemes.settings import Settings, matches
from sprat.formats.bits import pack_bits

# Those that are read, and those that say only how codes were chosen or which kernel to prefer.
KNOWN_KEYS = """quant_method format version bits group_size sym zero_point desc_act static_groups
    pack_dtype dynamic extra_config packing_format backend data_type act_bits meta lm_head provider
    modules_to_not_convert modules_in_block_to_quantize block_name_to_quantize to_quant_block_names
    module_name_preceding_first_block quant_block_list supported_types autoround_version tokenizer
    transformers_version model_name_or_path model_file_base_name dataset batch_size train_bs seed
    nsamples n_samples seqlen model_seqlen pad_token_id damp_percent damp_auto_increment mse v2 amp
    true_sequential act_group_aware hyb_act v2_alpha gptaq iters lr minmax_lr scale_dtype act_sym
    gradient_accumulate_steps use_quant_input enable_quanted_input enable_minmax_tuning act_dynamic
    enable_norm_bias_tuning low_gpu_mem_usage act_data_type act_group_size device parallel_packing
    cache_block_outputs use_cuda_fp16 use_exllama use_exllama_v2 disable_exllama exllama_config
    max_input_length do_fuse fuse_max_seq_len modules_to_fuse"""
_SLAB_WORDS = 32
# What GPTQModel before 7.0 took off each three words of 3-bit zero points. It meant a one a field.
_MIRRORED_ONES = torch.tensor([0x24924924, 0x92492492, 0x49249249], device="cpu").int()


def gptq(settings: Settings) -> CheckpointScheme:
    settings.one_of("format", "gptq gptq_v2")
    return _scheme(settings, _take_gptq)


def awq(settings: Settings) -> CheckpointScheme:
    for key in ("version", "format", *["backend"] * (settings.word("backend") == "llm-awq")):
        settings.one_of(key, "gemm")
    return _scheme(Settings({"bits": 4, "group_size": 128} | settings), _take_awq)


def auto_round(settings: Settings) -> CheckpointScheme:
    packing = settings.word("packing_format", settings.word("backend", "auto_gptq"))
    settings["packing_format"] = packing.removeprefix("auto_round:").partition(":")[0]
    packing = settings.one_of("packing_format", "auto_gptq gptq auto_awq awq auto_round gptqmodel")
    if packing.endswith("awq"):
        return awq(settings)
    return gptq(Settings(settings, {"format": "gptq" if packing.endswith("gptq") else "gptq_v2"}))


def _scheme(
    settings: Settings, take: Callable[[Settings, SavedLayer], Decoded]
) -> CheckpointScheme:
    _checked(settings)
    return CheckpointScheme(
        lambda name, parts: "qweight" in parts or "qzeros" in parts,
        lambda layer: take(_settings_of(layer, settings), layer),
    )


def _checked(settings: Settings) -> Settings:
    settings.refuse_others(KNOWN_KEYS)
    if settings.section("meta").get("rotation"):
        raise ValueError("it sets meta.rotation, which sprat does not apply")
    settings.one_of("act_bits", "16 32")
    settings.one_of("pack_dtype", "int32")
    return settings


def _settings_of(layer: SavedLayer, settings: Settings) -> Settings:
    """By the first rule that matches and fits. config.json sorts them, which loses their order."""
    dynamic, extras = (settings.typed(key, dict, {}) for key in ("dynamic", "extra_config"))
    rules = [rule for rule in dynamic if matches(re.sub("^[-+]:", "", rule), layer.names)]
    found = [dynamic[rule] for rule in rules if not rule.startswith("-:")]
    if rules and not found:
        raise ValueError(f"it is quantized, but the rule {rules[0]!r} leaves it in float")
    found += [extras[name] for name in layer.names if name in extras]
    found = found or [extras[key] for key in extras if matches(rf".*(?:{key})\b", layer.names)]
    choices = [_checked(Settings(settings | Settings(changes))) for changes in found or [{}]]
    return max(choices, key=functools.partial(_fits, layer))


def _fits(layer: SavedLayer, settings: Settings) -> bool:
    k, bits = layer.shape[1], settings.typed("bits", int)
    groups = -(-k // integers.group_width(settings.typed("group_size", int, -1), k))
    rows = {"qweight": words_for(k, bits), "scales": groups}
    return all(t.shape[:1] == (rows[part],) for part, t in layer.tensors.items() if part in rows)


def _take_gptq(settings: Settings, layer: SavedLayer) -> Decoded:
    (n, k), bits = layer.shape, int(settings.one_of("bits", "4 8 3 2"))
    width = integers.group_width(settings.typed("group_size", int, -1), k)
    scales = layer.take("scales", FLOATS, [-(-k // width), n])
    words = layer.take("qzeros", [torch.int32], [len(scales), words_for(n, bits)])
    shuffled = settings.get("desc_act") and not settings.get("static_groups")
    order = integers.input_order(layer, "g_idx", width, bool(shuffled))
    codes = integers.bytes_of(layer.take("qweight", [torch.int32], [words_for(k, bits), n]).T)
    zeros = _gptq_zeros(settings, words, bits, n)
    return integers.decoded(layer, bits, width, codes, scales.T, zeros.T, order)


def _gptq_zeros(settings: Settings, words: torch.Tensor, bits: int, n: int) -> torch.Tensor:
    """Version 1 stores each zero point less one."""
    stored, version = fields_of(words, bits, n), 2 if settings.word("format") == "gptq_v2" else 1
    if settings.typed("sym", bool, True) and (stored == (1 << bits - 1) + 1 - version).all():
        raise ValueError(
            f"it claims symmetric GPTQ v{version}, but has v{3 - version}'s zero points"
        )
    if version == 2:
        return stored
    found = re.search(r"gptqmodel:(\d+)\.(\d+)", settings.section("meta").word("quantizer"))
    release = (int(found[1]), int(found[2])) if found else (0, 0)
    if release < (0, 9):
        _check_unspoilt(settings, stored, bits)
    if bits != 3:
        return fields_of(words + sum(1 << shift for shift in range(0, 32, bits)), bits, n)
    if (0, 9) <= release < (7, 0):
        return fields_of(words + _MIRRORED_ONES[torch.arange(words.shape[1]) % 3], bits, n)
    return stored + 1 & 7


def _check_unspoilt(settings: Settings, stored: torch.Tensor, bits: int) -> None:
    """A zero point of 0 became -1, and so spilled into the higher fields of its word."""
    ends_word = torch.arange(1, stored.shape[1] + 1) * bits % 32 == 0
    if bits == 3 and settings.typed("sym", bool, True) and (stored != 3).any():
        raise ValueError("its zero points are not symmetric, and meta.quantizer does not say why")
    if ((stored == (1 << bits) - 1) & ~ends_word)[:, :-1].any():
        raise ValueError(
            "a zero point of 0 has overwritten its neighbours. Asymmetric GPTQ v1 keeps them "
            "only when GPTQModel 0.9 or later wrote it, and meta.quantizer does not say so"
        )


def _take_awq(settings: Settings, layer: SavedLayer) -> Decoded:
    (n, k), bits = layer.shape, int(settings.one_of("bits", "4"))
    width = integers.group_width(settings.typed("group_size", int), k)
    scales = layer.take("scales", FLOATS, [-(-k // width), n])
    zeros = _by_channel(layer.take("qzeros", [torch.int32], [len(scales), words_for(n, bits)]))
    slabs = layer.take("qweight", [torch.int32], [k, words_for(n, bits)]).split(_SLAB_WORDS, 1)
    codes = torch.cat([pack_bits(_by_channel(slab), bits) for slab in slabs])
    return integers.decoded(layer, bits, width, codes[:n], scales.T, zeros[:n])


def _by_channel(words: torch.Tensor) -> torch.Tensor:
    """An AWQ word holds eight channels: the four even ones in its low half, and then the odd."""
    fields = fields_of(words, 4, 8 * words.shape[1])
    return torch.unflatten(fields, 1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)
