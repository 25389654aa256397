"""A hook that Python imports as it starts, and that gives the children of a simulated job the same GPUs."""

import json
import os

from simulated_h100 import VARIABLE, Simulation

if VARIABLE in os.environ and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
    Simulation(**json.loads(os.environ[VARIABLE])).install()
