"""The runs of tools/failure_study.py, which are all in `cases`."""
