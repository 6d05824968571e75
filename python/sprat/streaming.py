"""Quantizes a checkpoint from disk to disk, with one block in memory at a time."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from tqdm.auto import tqdm

from sprat.calibration.batches import Call, calls_of
from sprat.calibration.lockstep import Lockstep
from sprat.calibration.stages import Stage
from sprat.checkpoints import sharded
from sprat.formats.spec import ELEMENT
from sprat.integrations.paging import PagedModel
from sprat.integrations.save import SHARD_SIZE, write
from sprat.nn.recipe import Recipe
from sprat.quantization import Job, warn_of_unreached
from sprat.runtime.memory import release_temporaries


class Streaming:
    """Each quantized block goes to a file in `work`. One that is there already is not redone."""

    def __init__(self, paged: PagedModel, recipe: Recipe) -> None:
        self._paged, self._model, self._recipe = paged, paged.model, recipe
        self._job, self._work = Job(self._model, recipe), Path()
        # A layer that is in no block, such as a head, is one by itself.
        self._layers = {block: list[str]() for block in paged.blocks}
        for name in self._job.layers:
            block = next((b for b in paged.blocks if f"{name}.".startswith(f"{b}.")), name)
            self._layers.setdefault(block, []).append(name)
        order = {name: at for at, (name, _) in enumerate(self._model.named_modules())}
        self._blocks = sorted(self._layers.keys() & order.keys(), key=order.__getitem__)
        self._lockstep, self._done = Lockstep(self._model, self._blocks), set[str]()

    def run(self, functions: Sequence[Callable[[], Any]], title: str) -> list[Any]:
        """The results of functions that call the model, as it is now."""
        bar = tqdm(desc=title, total=len(self._blocks), unit="block")
        with bar, torch.no_grad(), self._lockstep.running(functions) as results:
            while block := self._lockstep.next_block():
                self._page_in(block)
                self._lockstep.advance(block)
                self._page_out(block)
                bar.update()
        return results

    def quantize(self, work: Path, calibration: Iterable[Any] | None) -> None:
        self._work, job = work, self._job
        calls = [] if calibration is None else calls_of(self._model, calibration)
        functions = [functools.partial(call.on, self._model) for call in calls]
        job.untie()
        job.progress = tqdm(
            desc=f"Quantizing to {self._recipe}", total=len(job.layers), unit="layer"
        )
        unreached: list[str] = []
        with job.progress, torch.no_grad():
            with self._lockstep.running(functions, are_light=True):
                while job.left and (block := self._lockstep.next_block()):
                    unreached += self._quantize_block(block, self._lockstep.calls_at(block))
                    self._lockstep.advance(block)
                    self._page_out(block)
            for block in self._blocks:
                if block not in self._done:
                    unreached += self._quantize_block(block, [], bool(calls))
                    self._page_out(block)
            job.tables.quantize()
        warn_of_unreached(unreached if calls else [])

    def write(self, folder: Path, notes: dict[str, Any]) -> None:
        paged = [*filter(self._paged.is_paged, self._blocks)]
        elsewhere = tuple(f"{block}." for block in paged)
        write(self._model, folder, notes=notes, elsewhere=elsewhere, max_shard_size=SHARD_SIZE)
        sharded.add_files([*map(self._file_of, paged)], folder)

    def _quantize_block(
        self, block: str, calls: list[Call], is_calibrating: bool = True
    ) -> list[str]:
        """Leaves it in memory. Returns those of its layers that no call has reached."""
        job, layers = self._job, self._layers[block]
        if block not in self._done and self._file_of(block).exists():
            job.leave_blank(layers)
            self._done.add(block)
            self._load_quantized(block)
            return []
        self._page_in(block)
        if block in self._done:
            return []
        job.check_values(layers)
        if calls and layers:
            job.calibrate(Stage(layers, functools.partial(self._run_block, block, calls), block))
        rest = [name for name in layers if name in job.left]
        job.check_pruning(rest, is_calibrating)
        job.round_to_nearest(rest)
        state = self._model.get_submodule(block).state_dict(prefix=f"{block}.")
        tensors = {
            key: t.as_subclass(torch.Tensor).cpu()
            for key, t in state.items()
            if not key.endswith(ELEMENT)
        }
        sharded.write_file(tensors, self._work / "unfinished")
        sharded.finish_file(self._work / "unfinished", self._file_of(block))
        self._done.add(block)
        return rest

    def _run_block(
        self, block: str, calls: list[Call], count: int | None = None
    ) -> list[Any] | None:
        from transformers import Cache

        module, outputs = self._model.get_submodule(block), []
        for call in itertools.islice(calls, count):
            # Copies, in case the block works in place, or its model insists on a cache.
            args = tree_map_only(torch.Tensor, torch.clone, call.args)
            output = module(*args, **tree_map_only(Cache, copy.deepcopy, call.kwargs))
            outputs += [output] * bool(count)
        return outputs

    def _page_in(self, block: str) -> None:
        if block not in self._done:
            self._paged.page_in(block)
        elif self._paged.is_paged(block):
            self._load_quantized(block)

    def _load_quantized(self, block: str) -> None:
        saved = safetensors.torch.load_file(self._file_of(block))
        device = self._paged.device
        state = {key.removeprefix(f"{block}."): tensor.to(device) for key, tensor in saved.items()}
        module: nn.Module = self._model.get_submodule(block)
        module.load_state_dict(state, assign=True)

    def _page_out(self, block: str) -> None:
        self._paged.page_out(block)
        release_temporaries()

    def _file_of(self, block: str) -> Path:
        return self._work / f"{block}.safetensors"
