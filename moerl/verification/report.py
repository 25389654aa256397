"""What a verification found."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Check:
    stage: str
    name: str
    summary: str
    figures: dict[str, float] = field(default_factory=dict)
    """Empty if the check could not tell."""
    fault: str | None = None
    """What is wrong, if the check failed."""


def first_fault(checks: list[Check]) -> str | None:
    """Checks come in the order of cause and effect, so later faults may only follow from this one."""
    return next((f"{check.stage}: {check.fault}" for check in checks if check.fault), None)
