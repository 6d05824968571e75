"""Lets vLLM's CUDA wheel run on a CPU, as its own CPU platform without the native operators."""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class TorchPlatform(CpuPlatform):
    import_kernels = classmethod(lambda cls: None)
    # On x86 it would ask for Triton and for oneDNN's kernels.
    get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)

    @classmethod
    def check_and_update_config(cls, config):
        super().check_and_update_config(config)
        config.parallel_config.worker_cls = "cpu_worker.TorchWorker"


def class_name():
    """The entry point in `vllm.platform_plugins`."""
    return "cpu_platform.TorchPlatform"
