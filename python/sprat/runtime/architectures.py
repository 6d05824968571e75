"""Which kernel a GPU would get, worked out from its architecture's name alone."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch

from sprat.formats.spec import WeightSpec
from sprat.runtime.backends import NativeBackend, load_backend

_OLDEST = (7, 5)


@dataclass(frozen=True)
class Architecture:
    name: str  # Such as "sm_90" or "gfx942".
    capability: tuple[int, int] | None = None  # If it is NVIDIA's.

    @staticmethod
    def named(text: str) -> Architecture:
        name = text.strip().lower()
        if found := re.fullmatch(r"(gfx[0-9a-f]{3,4})(:.*)?", name):
            return Architecture(found[1])
        if found := re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])[af]?", name):
            return Architecture(f"sm_{found[1]}{found[2]}", (int(found[1]), int(found[2])))
        raise ValueError(f"{text!r} is not a GPU architecture, such as sm_90 or gfx942")

    @staticmethod
    def of(device: torch.device) -> Architecture:
        properties = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return Architecture(properties.gcnArchName.partition(":")[0])
        return Architecture.named(f"{properties.major}.{properties.minor}")

    def could_use(self, row: NativeBackend) -> bool:
        """Whether a full build of the back end would run here."""
        if self.capability is None:
            return self.name in row.amd_architectures
        is_nvidias = row.device_type == "cuda" and not row.amd_architectures
        return (
            is_nvidias and self.capability >= _OLDEST and row.family in (None, self.capability[0])
        )

    def code_in(self, row: NativeBackend) -> str | None:
        """What would run here, of what the installed library holds."""
        if not self.could_use(row) or load_backend(row.name):
            return None
        held: list[str] = torch.ops.sprat.architectures(row.name).split()
        if self.capability is None:
            return self.name if self.name in held else None
        # Machine code runs on later GPUs of its own major version, and PTX on all later ones.
        # Code whose name ends in "a" runs on its own alone.
        major = self.capability[0]
        older = [code for code in held if _capability_of(code) <= self.capability]
        older = [c for c in older if not c.endswith("a") or _capability_of(c) == self.capability]
        machine_code = [c for c in older if c.startswith("sm_") and _capability_of(c)[0] == major]
        ptx = [code for code in older if code.startswith("compute_")]
        return max(machine_code or ptx, key=_capability_of, default=None)

    def runs(self, row: NativeBackend, spec: WeightSpec) -> bool:
        """In float16, which every GPU back end takes."""
        code = self.code_in(row)
        if code is None or row.name not in spec.scheme.variants[0].backends:
            return False
        return row.name != "cuda" or not spec.scheme.is_sparse or _capability_of(code) > _OLDEST


def _capability_of(code: str) -> tuple[int, int]:
    return divmod(int(re.sub(r"\D", "", code)), 10)
