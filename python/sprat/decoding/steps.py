"""Stands in for a model's forward during `generate`, and takes the calls that add one token.

A graph lasts for one `generate`, so that it cannot outlive an adapter, a hook or a weight.
"""

import contextlib
import functools
import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import Cache

from sprat.decoding import blocks
from sprat.decoding.cache import BackingCache, is_plain
from sprat.decoding.graphs import Recorder
from sprat.nn.hooks import has_hooks
from sprat.runtime.invariance import invariance

_INPUTS = ("input_ids", "position_ids", "attention_mask")
_MORE_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_MOST_TRIES = 3  # Compiling waits for the GPU too.
_logger = logging.getLogger("sprat")


class _Resources:
    """What a model keeps from one `generate` to the next."""

    def __init__(self, device: torch.device) -> None:
        self.recorder, self.lock, self.compiles = Recorder(device), threading.Lock(), True


_resources: weakref.WeakKeyDictionary[Any, _Resources] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def decoding_from_graphs(model: Any) -> Iterator[None]:
    if cause := obstacle(model):
        _logger.info("sprat: generate runs without a CUDA graph, because %s", cause)
        yield
        return
    resources = _resources.get(model)
    if resources is None or resources.recorder.device != model.device:
        resources = _resources[model] = _Resources(model.device)
    steps = _Steps(model, resources)
    with contextlib.ExitStack() as stack:
        if resources.lock.acquire(blocking=False):  # A second thread runs as before.
            stack.callback(resources.lock.release)
            stack.enter_context(blocks.replaced_forward(model, steps))
        yield
    if steps.calls > 1 and not steps.has_taken_one:
        _logger.info(
            "sprat: generate ran without a CUDA graph, because no call added just one token to a "
            "dynamic cache of only keys and values"
        )


def obstacle(model: Any) -> str:
    devices = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    if len(devices) > 1 or not _has_graphs(model.device):
        return "the model is not on one GPU"
    if not model._can_compile_fullgraph or model.config.is_encoder_decoder:
        return "the model is no decoder with a static cache"
    if model.config._attn_implementation not in ("sdpa", "eager"):
        return f"its attention is {model.config._attn_implementation}"
    if model.training or any(map(has_hooks, itertools.islice(model.modules(), 1, None))):
        return "the model is in training mode, or has hooks"
    if invariance.plan:
        return "compiled code is not batch-invariant"
    return ""


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class _Steps:
    def __init__(self, model: Any, resources: _Resources) -> None:
        self.model, self.resources = model, resources
        self.thread: int | None = threading.get_ident()
        self.step: _Step | None = None
        self.calls, self.has_taken_one = 0, False

    def __call__(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        if args or threading.get_ident() != self.thread or not _adds_one_token(kwargs):
            return forward(*args, **kwargs)
        cache, step = kwargs[_cache_name(kwargs)], self.step
        if step and not step.follows(kwargs):
            self.thread = self.step = None
            return forward(**kwargs)
        if step is None or step.cache.length == step.cache.capacity:
            if not is_plain(cache) or any(
                getattr(self.model.config, n, False) for n in _MORE_OUTPUTS
            ):
                return forward(**kwargs)
            step = self.step = None  # Its memory goes as the next is made.
            step = self.step = _Step(self.model, self.resources, forward, kwargs)
            self.has_taken_one = True
        if (outputs := step(kwargs)) is None:
            self.thread = self.step = None
            return forward(**kwargs)
        return outputs


def _cache_name(kwargs: dict[str, Any]) -> str:
    """It differs between versions of transformers. Empty if the call has no cache."""
    return next((name for name, value in kwargs.items() if isinstance(value, Cache)), "")


def _adds_one_token(kwargs: dict[str, Any]) -> bool:
    ids, mask = kwargs.get("input_ids"), kwargs.get("attention_mask")
    if ids is None or ids.shape[1:] != (1,) or not _cache_name(kwargs):
        return False
    is_masked_plainly = mask is None or (isinstance(mask, torch.Tensor) and mask.dim() == 2)
    are_settings = all(isinstance(v, int | None) for v in _settings(kwargs).values())
    return is_masked_plainly and are_settings and not any(map(kwargs.get, _MORE_OUTPUTS))


def _settings(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs[name] for name in kwargs.keys() - {*_INPUTS, _cache_name(kwargs)}}


class _Step:
    """The model's forward on fixed tensors, until its cache is full."""

    def __init__(
        self, model: Any, resources: _Resources, forward: Any, kwargs: dict[str, Any]
    ) -> None:
        self.resources, self.settings = resources, _settings(kwargs)
        self.cache_name = _cache_name(kwargs)
        self.cache = BackingCache(kwargs[self.cache_name])
        self.inputs = {n: kwargs[n].clone() for n in _INPUTS if kwargs.get(n) is not None}
        if (mask := self.inputs.get("attention_mask")) is not None:
            self.inputs["attention_mask"] = mask.new_ones(
                len(mask), self.cache.capacity, dtype=torch.bool
            )
        self.forward = functools.partial(
            forward, **self.inputs, **self.settings, **{self.cache_name: self.cache.static}
        )
        self.blocks = blocks.blocks_of(model, len(self.cache.static.layers))
        self.replay: Callable[[], Any] | None = None
        self.tries, self.can_be_recorded = 0, False

    def follows(self, kwargs: dict[str, Any]) -> bool:
        names = {name for name in _INPUTS if kwargs.get(name) is not None}
        is_alike = names == self.inputs.keys() and _settings(kwargs) == self.settings
        return is_alike and self.cache.is_behind(kwargs[self.cache_name])

    def __call__(self, kwargs: dict[str, Any]) -> Any:
        """None if the model turns out to be one that a graph cannot hold."""
        for name, fixed in self.inputs.items():
            fixed[..., : kwargs[name].shape[-1]] = kwargs[name]
        if self.replay is None and self.can_be_recorded:
            self.replay = self.resources.recorder.record(self._run)
        outputs = self.replay() if self.replay else self._try_out()
        if outputs is None:
            return None
        self.cache.advance()
        changed = {"logits": outputs.logits.clone(), self.cache_name: self.cache.dynamic}
        return type(outputs)(**{**outputs, **changed})

    def _try_out(self) -> Any:
        self.tries += 1
        if self.tries > _MOST_TRIES:
            _logger.info(
                "sprat: generate runs without a CUDA graph, because a step waits for the GPU"
            )
            return None
        try:
            outputs, self.can_be_recorded = self.resources.recorder.try_out(self._run)
        # A block that asks more of its cache than an update raises the second.
        except (torch._dynamo.exc.TorchDynamoException, AttributeError) as error:
            _logger.warning("sprat: the model's blocks run uncompiled: %.300s", error)
            self.resources.compiles = False
            outputs, self.can_be_recorded = self.resources.recorder.try_out(self._run)
        return outputs

    def _run(self) -> Any:
        chosen = self.blocks if self.resources.compiles else []
        with blocks.compiled(chosen, self.cache.static), blocks.Substitutes():
            return self.forward()
