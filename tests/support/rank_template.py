"""Importing this turns a process into the one that test ranks are forked from. Tests never import it."""

import gc
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tools"))  # a fork server does not get pytest's path

import simulated_h100

import moerl.cli
import moerl.supervisor.main
import moerl.tasks.rl  # noqa: F401
from tests.support.ranks import die_with_parent

if simulated_h100.is_active():
    simulated_h100.device.allow_forks()
die_with_parent()
gc.freeze()
