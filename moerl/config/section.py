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
