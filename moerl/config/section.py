"""What every part of a recipe has in common."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

BUILTIN = "builtin:"

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
Text = Annotated[str, Field(min_length=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    """Attribute docstrings become docs/configuration.md. A validator's message starts with the key at fault."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def refuse_idle(self, section: str, switch: str, *details: str) -> None:
        """While `switch` is off its `details` do nothing, so a changed one is a mistake."""
        for key in details:
            default = type(self).model_fields[key].default
            if not getattr(self, switch) and getattr(self, key) != default:
                raise ValueError(f"{section}.{key} does nothing while {section}.{switch} is off. Leave it at {default}")


# FOLD: The most that moerl reads. Each is far above real use; docs/configuration.md lists them.
RECIPE_CHARACTERS = 2**20
"""Of one file or override, with its aliases written out."""
RECIPE_VALUES = 20_000
EXTENDS = 32
NESTING = 64
"""Of lists and mappings, in a recipe or a row."""
ROW_CHARACTERS = 2**28
"""Some coding sets have rows with 100 MB of tests."""
DOCUMENT_CHARACTERS = 2**30
"""Of a JSON file that is not one row to a line, as it is read whole."""
TEXT_CHARACTERS = 2**21
"""Of a prompt or a response: about half a million tokens."""
