"""All that depends on vLLM's version. Its names are imported from here, and only when used."""

import importlib
import importlib.metadata
import re
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

OLDEST, NEWEST_TESTED = (0, 26), (0, 36)

_LAYERS = "vllm.model_executor.layers"
_MODULES = {
    "vllm.config": "get_current_vllm_config",
    "vllm.distributed": "get_tensor_model_parallel_world_size tensor_model_parallel_all_gather",
    "vllm.logger": "init_logger",
    "vllm.transformers_utils.repo_utils": "get_hf_file_to_dict",
    "vllm.utils.torch_utils": "set_default_torch_dtype",
    "vllm.model_executor.parameter": "ModelWeightParameter",
    f"{_LAYERS}.activation": "SiluAndMul",
    f"{_LAYERS}.fused_moe": "FusedMoEMethodBase RoutedExperts UnquantizedFusedMoEMethod",
    f"{_LAYERS}.linear": "LinearBase LinearMethodBase UnquantizedLinearMethod "
    "WEIGHT_LOADER_V2_SUPPORTED register_weight_loader_v2_supported_method",
    f"{_LAYERS}.quantization": "QUANTIZATION_METHODS QuantizationConfig get_quantization_config "
    "register_quantization_config",
    f"{_LAYERS}.vocab_parallel_embedding": "ParallelLMHead VocabParallelEmbedding",
}


def __getattr__(name: str) -> Any:
    module = next((module for module, names in _MODULES.items() if name in names.split()), None)
    if module is None:
        raise AttributeError(name)
    try:
        return globals().setdefault(name, getattr(importlib.import_module(module), name))
    except (AttributeError, ImportError) as error:
        raise ImportError(f"{version_fault() or 'sprat cannot use this vLLM'}: {error}") from error


def installed_version() -> str | None:
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return None


def _release() -> tuple[int, ...]:
    """A build from a clone without tags calls itself 0.1.dev, and is taken to be recent."""
    found = re.match(r"(?!0\.1\.dev)(\d+)\.(\d+)", installed_version() or "")
    return tuple(map(int, found.groups())) if found else NEWEST_TESTED


def is_too_old() -> bool:
    return _release() < OLDEST


def version_fault() -> str:
    """Empty for a version that sprat has been run with."""
    if OLDEST <= _release() <= NEWEST_TESTED:
        return ""
    tested = "sprat supports vLLM {}.{} to {}.{}".format(*OLDEST, *NEWEST_TESTED)
    older = "vLLM" if is_too_old() else "sprat"
    return f"{tested}, and this is {installed_version()}; upgrade {older}"


def register_refusal(method: str, error: ImportError) -> None:
    """Has the name raise `error`, but only for someone who uses it."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise error

    def override(settings: Any, asked: str | None, *_: Any, **__: Any) -> None:
        if asked == method:
            refuse()

    try:
        base, register = map(__getattr__, ("QuantizationConfig", "register_quantization_config"))
    except ImportError:
        return
    members: dict[str, Any] = {"from_config": refuse, "get_config_filenames": refuse}
    members["override_quantization_method"] = override
    register(method)(type("Refusal", (base,), members))


def after_models_are_built(callback: Callable[[nn.Module], None]) -> None:
    """A quantization is shown layers and never the model, but each passes this function."""
    utils: Any = importlib.import_module("vllm.model_executor.model_loader.utils")
    record = utils.record_metadata_for_reloading

    def record_and_call(model: nn.Module) -> None:
        record(model)
        callback(model)

    utils.record_metadata_for_reloading = record_and_call


def own_method_name(settings: dict[str, Any], hf_config: Any, but_for: str) -> str | None:
    """The quantization that vLLM would pick for a checkpoint, if it has one."""
    names = [name for name in __getattr__("QUANTIZATION_METHODS") if name != but_for]
    for kind in map(__getattr__("get_quantization_config"), names):
        if name := kind.override_quantization_method(settings, None, hf_config=hf_config):
            return str(name)
    return settings["quant_method"] if settings["quant_method"] in names else None


def offloads_weights(vllm_config: Any) -> bool:
    offload = vllm_config.offload_config
    return bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size)


def path_of_silu(mlp: nn.Module) -> str | None:
    """Newer MLPs wrap it, for layers whose inputs vLLM quantizes."""
    module: Any = mlp._modules.get("act_fn")
    is_wrapped = type(module).__name__ == "ActAndMulQuant"
    is_silu = type(module.act if is_wrapped else module) is __getattr__("SiluAndMul")
    return "act_fn" + ".act" * is_wrapped if is_silu else None


def is_batch_invariant() -> bool:
    return bool(importlib.import_module("vllm.envs").VLLM_BATCH_INVARIANT)


def experts_feature_in_use(layer: Any) -> str:
    """One that needs vLLM's own modular kernels, or its own weights."""
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    features = {
        "LoRA": moe.is_lora_enabled,
        "data parallelism": parallel.dp_size > 1 or parallel.use_all2all_kernels,
        "load balancing": parallel.enable_eplb or moe.num_experts != moe.num_logical_experts,
        "fused shared experts": layer.expert_map_manager.num_fused_shared_experts,
    }
    return next((feature for feature, is_used in features.items() if is_used), "")


def padding_outputs(layer: nn.Module) -> int:
    """The last outputs of a merged layer that no checkpoint fills. They came after 0.26."""
    is_linear = isinstance(layer, __getattr__("LinearBase"))
    return int(getattr(layer, "padding_size", 0)) if is_linear else 0


def look_up_by_method(layer: Any) -> None:
    """Newer embeddings have a fused kernel, which reads a float weight."""
    if hasattr(layer, "use_fused_embedding"):
        layer.use_fused_embedding = False
