"""What all sections of a recipe share: their base class, the traits of keys, value types and limits on input.

Each limit is far above real use. docs/configuration.md lists them.
"""

from enum import Enum, auto
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

BUILTIN = "builtin:"
"""The prefix of the name of a model or task that comes with moerl."""
ENDLESS = 10**9
"""A number of steps that no run reaches. It is `train.steps` until the data show how many `train.epochs` takes."""

RECIPE_CHARACTERS = 2**20
"""The most characters in one recipe file or override, with its YAML aliases written out."""
RECIPE_VALUES = 20_000
"""The most values in one recipe file or override, counted in the same way."""
EXTENDS = 32
"""The most files in a chain of `extends`."""
NESTING = 64
"""The deepest nesting of lists and mappings, in a recipe or a row of data."""
ROW_CHARACTERS = 2**28
"""The most characters in a row of data. Some coding sets have rows with 100 MB of tests."""
DOCUMENT_CHARACTERS = 2**30
"""The most characters in a JSON file that is not one row to a line, and so is read whole."""
TEXT_CHARACTERS = 2**21
"""The most characters in a prompt or a response: about half a million tokens."""
STOP_TEXTS = 64
"""The most texts in `rollout.stop`."""

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
Text = Annotated[str, Field(min_length=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Trait(Enum):
    """A property of a recipe key, given in its annotation: `Annotated[PositiveInt, Trait.FREE_ON_RESUME]`.

    On a section's field in `Recipe`, a trait covers all of that section's keys. A key with no trait is taken to change
    what a run learns, so it may differ on resuming only if `checkpoint.allow_changes` lists it.
    """

    FREE_ON_RESUME = auto()
    """The key decides how long, where or how fast a run goes, not what it aims for, so it may differ on resuming."""
    DEFINES_WEIGHTS = auto()
    """A checkpoint's weights and optimizer state depend on the key, so it can never change in a run or its branches."""
    DEFINES_ROWS = auto()
    """The key decides which rows are read, and how. Allowing it to change also allows the data's hash to change."""
    NAMES_MODEL = auto()
    """Allowing the key to change also allows other base weights and another chat template. A branch keeps it."""
    FIXED_FOR_PROMOTION = auto()
    """Promotion's verdict rests on the key, so it cannot change on resuming while promotion is on, nor in a branch."""
    SHAPES_EVALUATION = auto()
    """The manifest records the key, because two evaluations are comparable only if they agree on it."""
    READ_BY_SFT = auto()
    """`moerl sft` reads the key. It warns of any other key that a recipe changes."""
    VLLM_ONLY = auto()
    """The key, which is in `rollout`, must keep its default unless `rollout.engine` is `vllm`."""
    BOUNDS_RATIO = auto()
    """The key bounds one objective's importance ratio, so its value means something else, or nothing, under another."""
    VERBATIM = auto()
    """An override is taken as typed. YAML would cut "after ####" short and turn "Answer: x" into a mapping."""
    QUOTABLE = auto()
    """An override is taken as typed, less any quotes: messages print it in quotes, which only a shell would remove."""
    PROSE = auto()
    """The value is free text, so in a recipe file a `#` close behind it is refused instead of read as a comment."""


class Section(BaseModel):
    """A frozen, strictly typed group of recipe keys.

    Attribute docstrings become docs/configuration.md. A validator's message must start with the key at fault, by which
    the loader finds the line that set it.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def keys_with(cls, *traits: Trait) -> tuple[str, ...]:
        """Return the keys that have any of the traits, in the schema's order. Those of inner sections are dotted."""
        keys = []
        for name, field in cls.model_fields.items():
            is_marked, section = any(trait in field.metadata for trait in traits), field.annotation
            if isinstance(section, type) and issubclass(section, Section):
                keys += [f"{name}.{key}" for key in (section.model_fields if is_marked else section.keys_with(*traits))]
            elif is_marked:
                keys.append(name)
        return tuple(keys)

    def refuse_unused(self, section: str, switch: str | tuple[str, ...], *details: str) -> None:
        """Refuse any of the keys `details` that was changed while the key `switch` is off, as it would do nothing.

        If there are several switches, any of them is enough.
        """
        switches = (switch,) if isinstance(switch, str) else switch
        off = " and ".join(f"{section}.{name}" for name in switches) + (" are" if switches[1:] else " is")
        for key in details:
            default = type(self).model_fields[key].default
            if not any(getattr(self, name) for name in switches) and getattr(self, key) != default:
                raise ValueError(f"{section}.{key} does nothing while {off} off. Leave it at {default}")
