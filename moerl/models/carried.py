"""The parts of a published model that moerl does not train, and that exports carry through unchanged.

They are multi-token-prediction (MTP) layers, and the vision tower of a multimodal wrapper. No sampled token depends on
either.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

PREDICTION_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
"""The names that configs have for their number of MTP layers."""
_MODULE = "mtp."


@dataclass(frozen=True)
class Carried:
    """Where a model's files keep the tensors that are carried. Each field holds what such names begin with."""

    claimed_layers: tuple[str, ...]
    """Each MTP layer that the config claims. The files may hold fewer."""
    modules: tuple[str, ...] = ()
    """The modules that are carried whole, whatever the config claims."""
    vision: str | None = None
    """The one among them that is a vision tower."""

    @classmethod
    def after_last_layer(cls, config: Any) -> Self:
        """For a family that numbers its MTP layers on from its last layer, as DeepSeek-V3 does."""
        return cls(tuple(f"model.layers.{config.num_hidden_layers + index}." for index in range(_claimed(config))))

    @classmethod
    def in_modules(cls, config: Any, entries_per_layer: int = 1, vision: str | None = None) -> Self:
        """For a family whose MTP layers are in the module `mtp`, where each takes some entries of `mtp.layers`."""
        lasts = ((index + 1) * entries_per_layer - 1 for index in range(_claimed(config)))
        modules = (_MODULE, vision) if vision else (_MODULE,)
        return cls(tuple(f"{_MODULE}layers.{last}." for last in lasts), modules, vision)

    def covers(self, name: str) -> bool:
        return name.startswith(self.modules + self.claimed_layers)

    def among(self, names: Collection[str]) -> list[str]:
        """Those of `names` that an export takes."""
        prefixes = self.modules + self.held_layers(names)
        return [name for name in names if name.startswith(prefixes)]

    def held_layers(self, names: Collection[str]) -> tuple[str, ...]:
        """The `claimed_layers` up to the first that has no tensor among `names`."""
        return tuple(takewhile(lambda layer: any(name.startswith(layer) for name in names), self.claimed_layers))

    def holds_vision(self, names: Collection[str]) -> bool:
        return self.vision is not None and any(name.startswith(self.vision) for name in names)


def _claimed(config: Any) -> int:
    return max(getattr(config, key, 0) or 0 for key in PREDICTION_KEYS)
