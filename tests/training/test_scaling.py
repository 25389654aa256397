"""Peak activation memory: the tensors that a step holds beyond the trainer's own."""

import shutil

from moerl.batch import divide_step
from moerl.runs.directory import Progress
from moerl.training.step import Learner
from tests.support.memory import TensorMemory
from tests.support.models import edit_config
from tests.support.training import grouped_sequences, make_recipe, make_trainer


def _peak(folder, groups):
    recipe = make_recipe(model={"init": "random"})
    trainer, group = make_trainer(folder, recipe), grouped_sequences([63] * 8)
    (shares,) = divide_step([group] * groups, 2, 1, 1024, share_prompts=True)
    held = [
        *trainer.parameters.values(),
        *trainer.optimizer.on_device(),
        *(s.gradient for s in trainer.optimizer.spans),
    ]
    with TensorMemory(ignored=held) as memory:
        Learner(trainer, recipe).step(shares, Progress(step=1), [1e-6] * 2)
    return memory.peak


def test_it_stays_flat_with_the_batch_and_at_most_doubles_with_16_times_the_vocabulary(ranks, tiny_model, tmp_path):
    peaks = {}
    for vocab, groups in ((4096, 4), (4096, 40), (65536, 4)):
        folder = shutil.copytree(tiny_model(), tmp_path / f"{vocab}-{groups}")
        edit_config(folder, vocab_size=vocab)
        (peaks[vocab, groups],) = ranks(1).run(_peak, folder, groups)
    print({key: f"{peak / 2**20:.1f} MiB" for key, peak in peaks.items()})
    assert peaks[4096, 40] < 1.1 * peaks[4096, 4] and peaks[65536, 4] < 2 * peaks[4096, 4]
