"""The parts of tools/stability_study.py."""
