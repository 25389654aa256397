"""The doctor, which says what broke in a run from its files alone. Begin at diagnosis.py. Nothing here imports torch.

To add a detector:

1. In the `*_detectors.py` that fits, write a function from a `History` to a `Finding` or None, and decorate it with
   `@detects("its symptom")`. `grading_faults` is a short example, and `findings.Detector` has the decorator's options.
2. List it in `diagnosis.DETECTORS`, after its causes and before its effects.
3. Give it a section, `### Its symptom`, in docs/troubleshooting.md.
4. Add made-up curves that raise it to `SYMPTOMS` in tests/support/histories.py. One that only gives notes
   gets a test in tests/doctor/test_symptoms.py instead, and goes in its `NOTES`.

`make test-unit` fails if a step is missing, or if a detector names a metric or a key that does not exist.
"""
