"""Starts engines, and compares what they give with transformers."""

import contextlib
import logging

import pytest
import torch
import vllm
from vllm.config import KernelConfig
from vllm.distributed import cleanup_dist_env_and_memory

from support import relative_error, tiny_llama

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.float16) if ON_GPU else ("cpu", torch.float32)
# Sums in another order, in fp16 or fp32. A wrong row or group gives errors near 1.
SAME = 5e-3 if ON_GPU else 1e-4
TOKENS = list(range(3, 27))
OPTIONS = {"max_model_len": 64, "kv_cache_memory_bytes": 1 << 24, "max_num_seqs": 4}
if ON_GPU:
    OPTIONS |= {"attention_backend": "TRITON_ATTN", "gpu_memory_utilization": 0.05}
else:
    OPTIONS |= {"compilation_config": {"custom_ops": ["none"]}}
if hasattr(KernelConfig, "enable_jit_warmup"):
    OPTIONS |= {"kernel_config": {"enable_jit_warmup": False}}


def llama(**changes):
    """Its groups can be split two ways, and each of its layers moves the logits."""
    sizes = {"hidden_size": 128, "intermediate_size": 192, "initializer_range": 0.06}
    return tiny_llama(DTYPE, **sizes | changes)


@contextlib.contextmanager
def engine(folder, **options):
    defaults = {"skip_tokenizer_init": True, "enforce_eager": True, "max_logprobs": -1}
    llm = None
    try:
        llm = vllm.LLM(str(folder), **OPTIONS | defaults | {"dtype": DTYPE} | options)
        yield llm
    finally:
        if llm:
            llm.llm_engine.engine_core.shutdown()
            vars(llm).clear()
        cleanup_dist_env_and_memory()


def assert_refused(words, folder, **options):
    with pytest.raises(ValueError, match=words), engine(folder, quantization="sprat", **options):
        pass


@contextlib.contextmanager
def sprats_log():
    lines, handler, logger = [], logging.Handler(), logging.getLogger("vllm.sprat")
    handler.emit = lambda record: lines.append(record.getMessage())
    vllm.logger._print_warning_once.cache_clear()
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


def model_in(llm):
    return llm.llm_engine.model_executor.driver_worker.get_model()


def served_logits(llm, tokens=TOKENS, **how):
    """After each token but the last, less their mean, which log-probabilities do not keep."""
    settings = vllm.SamplingParams(
        temperature=0, max_tokens=1, prompt_logprobs=-1, detokenize=False
    )
    (output,) = llm.generate({"prompt_token_ids": tokens}, settings, use_tqdm=False, **how)
    rows = [[row[token].logprob for token in sorted(row)] for row in output.prompt_logprobs[1:]]
    return centred(torch.tensor(rows))


def centred(logits):
    return logits.float() - logits.float().mean(-1, keepdim=True)


def error_against(model, llm, **how):
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS], device=model.device)).logits[0, :-1].cpu()
    return relative_error(served_logits(llm, **how), centred(expected))
