"""A model's tables of token embeddings, and the layers that share each one."""

from typing import Any

from torch import nn

from sprat.formats.checks import check_float_weight
from sprat.formats.spec import WeightSpec
from sprat.formats.weight import quantize_weight
from sprat.nn import choice, swap
from sprat.nn.float_layers import is_replaceable_embedding, may_share_table
from sprat.nn.recipe import Recipe


class Tables:
    """Checks each table when it is made, and changes the model only in `quantize`."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self._model, self._scheme = model, recipe.table_scheme
        # For each table, all the names of each layer that has it. An embedding comes first.
        self._tables = _tables_of(model, recipe) if self._scheme else []
        self.names = {names[0] for table in self._tables for names in table}
        for name in self.names:
            with swap.naming(name):
                swap.check_swappable(model, name)
                check_float_weight(self._weight_at(name), self._spec_at(name).scheme)

    def quantize(self) -> None:
        swap.untie(self._model, {*map(self._model.get_submodule, self.names)})
        for table in self._tables:
            weight = quantize_weight(self._weight_at(table[0][0]), self._spec_at(table[0][0]))
            for names in table:
                swap.replace(self._model, names, weight)
                swap.tie(self._model, names[0], table[0][0])

    def _weight_at(self, name: str) -> nn.Parameter:
        return self._model.get_parameter(f"{name}.weight")

    def _spec_at(self, name: str) -> WeightSpec:
        assert self._scheme
        options = self._scheme.options()
        return WeightSpec.for_float(self._weight_at(name), options.pop("format"), options)


def _tables_of(model: nn.Module, recipe: Recipe) -> list[list[list[str]]]:
    names = {
        module: its_names
        for module, its_names in choice.names_of_modules(model).items()
        if may_share_table(module) and not recipe.skips(its_names)
    }
    owners = [*filter(choice.is_transformers_model, model.modules())]
    found: list[Any] = [*map(_token_embeddings, owners)] if owners else [*names]
    weights = dict.fromkeys(m.weight for m in found if m in names and is_replaceable_embedding(m))
    if not weights:
        raise ValueError("the model has no float embedding of tokens that sprat can quantize")
    embeddings_first = sorted(names, key=lambda module: not isinstance(module, nn.Embedding))
    return [[names[m] for m in embeddings_first if m.weight is weight] for weight in weights]


def _token_embeddings(owner: Any) -> Any:
    try:
        return owner.get_input_embeddings()
    except NotImplementedError:  # It takes no tokens.
        return None
