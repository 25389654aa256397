"""A run on disk. Begin at `RunDirectory` in `directory.py`, which names every file of a run.

`manifest.py` records what a run was made from and checks its checkpoints, `resuming.py` decides whether a recipe may
continue a run or branch from it, and `files.py` has the atomic writes and the locks that they all use.
"""
