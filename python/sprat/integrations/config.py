"""The `quantization_config` that transformers takes."""

import copy
from collections.abc import Iterable
from typing import Any, Literal, Self

from transformers.utils.quantization_config import QuantizationConfigMixin

from sprat.checkpoints.schemes.manifest import METHOD, is_request
from sprat.formats.scheme import GroupSize
from sprat.nn.recipe import Formats, Recipe


class SpratConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Has `from_pretrained` put a model on sprat's kernels. The arguments are `quantize`'s.

    A float checkpoint is quantized as it is read. A quantized one keeps its own formats.
    """

    _manifest: dict[str, Any] | None = None  # Of a model that is quantized.

    def __init__(
        self,
        format: Formats = "w4a16",
        *,
        group_size: GroupSize = "auto",
        zero_point: bool | None = None,
        element: str | None = None,
        input_element: str | None = None,
        skip: Iterable[str] | None = None,
        embeddings: bool | str = False,
        calibration: Literal[False] | None = None,
        prune: Literal["magnitude"] | None = None,
        rotate: bool | None = None,
    ) -> None:
        self.quant_method, self.format, self.prune = METHOD, format, prune
        self.group_size, self.zero_point = group_size, zero_point
        self.element, self.input_element = element, input_element
        self.skip = skip if skip is None or isinstance(skip, str) else list(skip)
        self.embeddings, self.calibration, self.rotate = embeddings, calibration, rotate
        self._recipe()

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Self | tuple[Self, dict[str, Any]]:
        if not is_request(config_dict | {"quant_method": METHOD}):
            config = cls()
            config._manifest = copy.deepcopy(config_dict)
        else:
            config = cls(**{k: v for k, v in config_dict.items() if k != "quant_method"})
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._manifest or dict(vars(self)))

    def _recipe(self) -> Recipe:
        names = ("group_size", "zero_point", "element", "input_element")
        options = {name: getattr(self, name) for name in names}
        recipe = Recipe(self.format, options, self.skip, self.embeddings, self.prune, self.rotate)
        how = "Calibrate with sprat.quantize or the command, and save the model"
        if self.calibration is None:
            recipe.ask_for_calibration(how, "calibration=False")
        elif self.calibration is not False:
            raise ValueError(f"a model cannot be calibrated while it loads. {how}")
        return recipe
