"""Importing this turns a process into the one that test ranks are forked from. Tests never import it."""

import gc

import moerl.training.loop  # noqa: F401
from tests.support.ranks import die_with_parent

die_with_parent()
gc.freeze()
