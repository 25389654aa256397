"""Runs a command on simulated H100s, with real numbers.

python tools/simulated_h100 --gpus 2 moerl train quickstart rollout.engine=transformers
"""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from simulated_h100 import Simulation, obstacle

parser = argparse.ArgumentParser("simulated_h100", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--gpus", type=int, choices=range(1, 9), default=1)
parser.add_argument("--disk", type=Path, metavar="FOLDER", help="keep the GPUs' memory in files there, not in RAM")
parser.add_argument("command", nargs=argparse.REMAINDER)
arguments = parser.parse_args()
if not arguments.command:
    parser.error("give a command to run")
if arguments.disk and not arguments.disk.is_dir():
    parser.error(f"--disk: {arguments.disk} is not a folder")
if reason := obstacle():
    parser.error(reason)
simulation = Simulation(arguments.gpus, disk=str(arguments.disk.resolve()) if arguments.disk else None)
try:
    os.execvpe(arguments.command[0], arguments.command, os.environ | simulation.environment())
except OSError as error:
    parser.error(f"cannot run {arguments.command[0]}: {error.strerror}")
