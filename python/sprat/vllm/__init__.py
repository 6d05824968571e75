"""The plug-in for vLLM, which finds `register` through an entry point."""

from sprat.checkpoints.schemes.manifest import METHOD
from sprat.vllm import compat


def register() -> None:
    """Adds `--quantization sprat`. It runs in every process of every vLLM, so it does no more."""
    try:
        from sprat.vllm.config import SpratQuantizationConfig
    except ImportError as error:  # Those who have not asked for sprat must be able to go on.
        return compat.register_refusal(METHOD, error)
    compat.register_quantization_config(METHOD)(SpratQuantizationConfig)
