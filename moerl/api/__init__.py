"""What `moerl` exports. It imports torch only once a job starts."""

from moerl.analysis.evaluation import Summary as Summary
from moerl.analysis.statistics import Estimate as Estimate
from moerl.api.jobs import evaluate as evaluate
from moerl.api.jobs import sft as sft
from moerl.api.jobs import train as train
from moerl.api.protocols import Environment as Environment
from moerl.api.protocols import Loss as Loss
from moerl.api.protocols import Reward as Reward
from moerl.api.reading import Run as Run
from moerl.api.reading import read_run as read_run
from moerl.config.loading import load_recipe as load_recipe
from moerl.config.schema import Recipe as Recipe
from moerl.doctor.findings import Finding as Finding
from moerl.errors import InputError as InputError
from moerl.errors import MoerlError as MoerlError
from moerl.errors import RunError as RunError
from moerl.errors import StoppedError as StoppedError
