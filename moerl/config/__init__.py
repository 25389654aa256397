"""Recipes: their typed schema, and how YAML files and overrides become one. Begin at `Recipe` in `schema.py`.

To add a key:

1. Add a field to its section, in `schema.py`, `task.py`, `objective.py` or `resources.py`. Its default must keep
   earlier runs on their course, and its docstring becomes its entry in the manual.
2. Annotate it with each `Trait` of `section.py` that applies. With none, it may change on resuming only if
   `checkpoint.allow_changes` lists it. It also has the traits of its section's field in `Recipe`.
3. Run `python tools/config_reference.py`, which rewrites the tables of docs/configuration.md.

`user_code.py` imports the functions that a recipe names, and `redaction.py` keeps secrets out of their errors.
"""
