"""What all of a job's processes share while it runs.

Begin at `job`, which is what each process is told. `reporting` carries their messages and failures back.
"""
