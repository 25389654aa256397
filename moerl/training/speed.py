"""How fast the trainer runs, and where its time goes. All ranks call these together."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from moerl.backend import parallel
from moerl.backend.trainer import Trainer
from moerl.config.schema import Recipe
from moerl.runs.directory import RunDirectory


class Speedometer:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._ceiling = sum(parallel.from_all(matmul_flops(trainer.device, trainer.dtype)))
        self.metrics: dict[str, float] = {}
        """Of the last block that was measured."""

    @contextmanager
    def measuring(self) -> Iterator[None]:
        work, start = self._trainer.work, time.perf_counter()
        work.flops = work.trained_tokens = 0
        yield
        own = torch.tensor([work.flops, work.trained_tokens], dtype=torch.float64, device=self._trainer.device)
        flops, tokens = parallel.total(own).tolist()
        self.metrics = {
            "speed/tokens": int(tokens),
            "speed/ceiling_tflops": self._ceiling / 1e12,
            "speed/utilization": flops / (time.perf_counter() - start) / self._ceiling,
        }


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Per second, in the fastest of a few large square products."""
    size, repeats = (8192, 8) if device.type == "cuda" else (768, 12)
    # Random values, because a GPU draws less power on constant ones, and so runs at a higher clock.
    matrix = torch.randn(size, size, dtype=dtype, device=device, generator=torch.Generator(device))
    product, times = torch.empty_like(matrix), []
    for _ in range(repeats):
        start = time.perf_counter()
        torch.mm(matrix, matrix, out=product)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


@contextmanager
def profiling(recipe: Recipe, run: RunDirectory, step: int) -> Iterator[None]:
    if step not in recipe.train.profile_steps:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    path = run.profile(step, parallel.rank())
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(path))
