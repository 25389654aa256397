"""What slime hands to a reward, `(args, sample)`, made from one of moerl's responses.

Its rewards check `isinstance(sample, Sample)`, so the sample is of slime's own class. Where slime is not installed,
`from slime.utils.types import Sample` gives the one defined here.
"""

import copy
import importlib
import inspect
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, is_dataclass
from enum import Enum
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from moerl.data.cells import as_structure
from moerl.rewards.sample import Sample

_TYPES = "slime.utils.types"


@dataclass
class SlimeSample:
    class Status(Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    group_index: int | None = None
    index: int | None = None
    prompt: str = ""
    tokens: list[int] = field(default_factory=list)
    response: str = ""
    response_length: int = 0
    label: Any = None
    reward: Any = None
    loss_mask: list[int] | None = None
    status: Status = Status.PENDING
    metadata: Any = field(default_factory=dict)

    @property
    def effective_response_length(self) -> int:
        return self.response_length

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"status": self.status.value}


class _StandIn(MetaPathFinder, Loader):
    """Asked last, so an installed slime comes first."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=name != _TYPES) if name in ("slime", "slime.utils", _TYPES) else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == _TYPES:
            vars(module)["Sample"] = SlimeSample


def offer_types() -> None:
    if not any(isinstance(finder, _StandIn) for finder in sys.meta_path):
        sys.meta_path.append(_StandIn())


def sample_class(function: Callable[..., Any]) -> Any:
    """The one that the function's module imported, which may be a fork's, or else slime's."""
    imported = getattr(inspect.unwrap(function), "__globals__", {}).get("Sample")
    if is_dataclass(imported) and hasattr(imported, "Status"):
        return imported
    try:
        return importlib.import_module(_TYPES).Sample
    except ImportError:  # slime's source is at hand without its dependencies, so the function cannot use it either
        return SlimeSample


def arguments() -> Namespace:
    """The options that slime's own dispatcher reads, all unset. It then goes by `metadata["rm_type"]`."""
    return Namespace(custom_rm_path=None, rm_type=None, rm_url=None, reward_key=None, eval_reward_key=None)


def as_sample(sample: Sample, kind: Any, index: int = 0) -> Any:
    """The prompt is always text, since rewards read `sample.prompt + sample.response`."""
    problem = sample.problem
    prompt = problem.prompt
    if not isinstance(prompt, str):
        prompt = sample.prompt_text or "".join(f"{message['content']}\n" for message in prompt)
    made = kind(
        index=index,
        prompt=prompt,
        tokens=sample.prompt_ids + sample.ids,
        response=sample.response,
        response_length=len(sample.ids),
        label=copy.deepcopy(problem.row.get("label", problem.answer)),
        status=kind.Status.TRUNCATED if sample.is_truncated else kind.Status.COMPLETED,
        metadata=copy.deepcopy(as_structure(problem.column("metadata")) or {}),
    )
    made.tool_call_count = len(sample.written) - 1  # as slime's tool examples record it
    return made
