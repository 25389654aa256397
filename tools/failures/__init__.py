"""The parts of tools/failure_study.py."""
