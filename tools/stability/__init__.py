"""The parts of tools/stability_study.py. Begin with `design`; `running` trains the runs and `summary` reports them."""
