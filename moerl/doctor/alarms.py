"""The detectors, following a run as it goes."""

from moerl.doctor.diagnosis import diagnose
from moerl.doctor.findings import Finding
from moerl.doctor.history import History, Row


class Alarms:
    def __init__(self, history: History) -> None:
        self.history = history
        self._raised: set[tuple[str, str]] = set()

    def after(self, row: Row) -> list[Finding]:
        """Those that this step is the first to raise."""
        self.history.add(row)
        alarms = {(own.symptom, own.severity): own for own in diagnose(self.history) if own.is_alarm}
        new = [finding for key, finding in alarms.items() if key not in self._raised]
        self._raised.update(alarms)
        return new
