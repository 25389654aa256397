"""Every detector is declared, listed and in the manual. test_symptoms.py tries each on made-up curves."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from moerl import doctor
from moerl.config.loading import KEYS, SECTIONS
from moerl.doctor.diagnosis import DETECTORS
from moerl.doctor.findings import MANUAL, Detector, Finding, detects

MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(doctor.__path__, "moerl.doctor.")
    if module.name not in ("moerl.doctor.diagnosis", "moerl.doctor.findings", "moerl.doctor.history")
]


def test_every_public_function_beside_the_detectors_is_declared_as_one():
    undeclared = [
        f"{module.__name__}.{name}"
        for module in MODULES
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and not name.startswith("_")
    ]
    assert not undeclared, "Decorate a detector with @detects, and begin a helper's name with an underscore."


def test_every_detector_is_listed_once_under_a_symptom_of_its_own():
    declared = {value for module in MODULES for value in vars(module).values() if isinstance(value, Detector)}
    assert not [detector.symptom for detector in declared - set(DETECTORS)], "Add it to diagnosis.DETECTORS."
    assert len({detector.symptom for detector in DETECTORS}) == len(DETECTORS) == len(declared)


def test_every_detector_has_a_section_in_the_manual():
    headings = re.findall(r"^### (.+)", (Path(__file__).parents[2] / MANUAL).read_text().lower(), re.MULTILINE)
    missing = [detector.symptom for detector in DETECTORS if detector.symptom.lower() not in headings]
    assert not missing, f"Give each a section, `### Its symptom`, in {MANUAL}."


def test_the_doctor_names_only_metrics_and_keys_that_exist():
    """An unknown metric reads as an empty series, so its detector would never fire."""
    source = "".join(path.read_text() for path in Path(doctor.__file__).parent.glob("*.py"))
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    metrics, read = set(re.findall(r"`([\w/]+)`", page)), set(re.findall(r'"(\w+/\w+)"', source))
    assert len(read) > 20 and not read - metrics
    advised = set(re.findall(rf"\b((?:{'|'.join(SECTIONS)})\.\w+)=", source))
    assert len(advised) > 10 and not advised - set(KEYS)


def test_a_detector_explains_only_the_symptoms_of_others():
    symptoms = {detector.symptom for detector in DETECTORS}
    for detector in DETECTORS:
        assert set(detector.explains) <= symptoms - {detector.symptom}, detector.symptom


def test_a_fatal_finding_that_training_would_not_look_for_is_refused():
    def find(history):
        return Finding("fatal", 1, "evidence", "cause", "fix")

    with pytest.raises(AssertionError, match="must declare may_be_fatal"):
        detects("Bad thing")(find)(None)
    finding = detects("Bad thing", may_be_fatal=lambda _: True)(find)(None)
    assert (finding.symptom, finding.manual) == ("Bad thing", f"{MANUAL}#bad-thing")
