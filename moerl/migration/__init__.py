"""Translating the command line of verl's `main_ppo` into a recipe, for `moerl from-verl`.

Begin at `translation.translate`. `arguments` reads the command line as Hydra would, and `rules` converts the values.
The settings themselves are listed in `moerl/config/equivalents.py`.
"""
