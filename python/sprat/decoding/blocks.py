"""Compiles a decoder's blocks for one token. All that are alike share one compilation."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

# For each kind of block, batch size, back end and model that a process may see.
_MOST_COMPILATIONS = 64


def blocks_of(model: Any, count: int) -> list[Any]:
    """None, unless there is one for each of a cache's `count` layers, which uses only that."""
    modules = model.get_decoder().modules()
    blocks = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    used = [{getattr(m, "layer_idx", None) for m in block.modules()} - {None} for block in blocks]
    return blocks if used == [{index} for index in range(count)] else []


@contextlib.contextmanager
def replaced_forward(module: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` gets the module's own forward first."""
    own, forward = vars(module).get("forward"), module.forward
    module.forward = functools.wraps(forward)(functools.partial(wrapper, forward))
    try:
        yield
    finally:
        del module.forward
        if own:
            module.forward = own


@contextlib.contextmanager
def compiled(blocks: list[Any], cache: Any) -> Iterator[None]:
    """For the calls that are given this cache."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._dynamo.config.patch(recompile_limit=_MOST_COMPILATIONS))
        for block, layer in zip(blocks, cache.layers, strict=False):
            stack.enter_context(replaced_forward(block, functools.partial(_call, cache, layer)))
        yield
    if blocks:
        torch._foreach_add_([layer.cumulative_length for layer in cache.layers], 1)


class Substitutes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and torch.compiler.is_compiling():
            func = _attention
        # transformers' masks copy a scalar from the host, which a graph cannot hold.
        elif func is torch.tensor and len(args) == 1 and isinstance(args[0], int | float):
            func, args = torch.full, ((), *args)
        return func(*args, **kwargs or {})


class _OneLayer:
    """Ignores the layer's number, so that compiled code does not depend on it.

    All layers' lengths are raised afterwards, in one launch.
    """

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        layer, position = self.layer, self.layer.cumulative_length.view(1)
        return layer.keys.index_copy_(2, position, keys), layer.values.index_copy_(
            2, position, values
        )


def _call(cache: Any, layer: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not any(value is cache for value in (*args, *kwargs.values())):
        return forward(*args, **kwargs)
    for tensor in (layer.keys, layer.values):
        torch._dynamo.maybe_mark_dynamic(tensor, 2)
    if isinstance(mask := kwargs.get("attention_mask"), torch.Tensor):
        torch._dynamo.maybe_mark_dynamic(mask, mask.dim() - 1)
    given = {name: _OneLayer(layer) if v is cache else v for name, v in kwargs.items()}
    return _run_block(forward, [_OneLayer(layer) if v is cache else v for v in args], given)


@torch.compile(fullgraph=True)
def _run_block(forward: Any, args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any
) -> torch.Tensor:
    """With one query, torch's kernels leave most of a GPU idle, and need shared heads copied."""
    mask, scale = options.get("attn_mask"), options.get("scale")
    is_plain = not any(options.get(name) for name in ("dropout_p", "is_causal", "enable_gqa"))
    if not is_plain or query.shape[-2] != 1 or mask is None or mask.dtype != torch.bool:
        return F.scaled_dot_product_attention(query, key, value, **options)
    scores = (query.float() * key).sum(-1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    weights: torch.Tensor = scores.masked_fill(~mask[..., 0, :], -torch.inf).softmax(-1)
    return (weights[..., None] * value).sum(-2, keepdim=True).to(query.dtype)
