"""Faults to plant in either engine. Each gives the methods to replace, and the words that must name its cause."""

from dataclasses import replace

import numpy as np


def _swapped_experts(engine):
    real = engine.load_weights

    def load_weights(self, chunks, version, *rest):
        def swap(name, tensor):
            return tensor[[0, 1, 5, 3, 4, 2, 6, 7]] if ".layers.1." in name and ".experts." in name else tensor

        real(self, ({name: swap(name, tensor) for name, tensor in chunk.items()} for chunk in chunks), version, *rest)

    return {"load_weights": load_weights}


def _skipped_sync(engine):
    real, sent = engine.load_weights, {}

    def load_weights(self, chunks, version, *rest):
        """It reports the new version, but the last of verification's syncs brings the weights of the one before."""
        sent[version] = [{name: tensor.clone() for name, tensor in chunk.items()} for chunk in chunks]
        real(self, sent[min(version, 1)], version, *rest)

    return {"load_weights": load_weights}


def _wrong_temperature(engine):
    real = engine.stream
    return {"stream": lambda self, prompts, sampling: real(self, prompts, replace(sampling, temperature=0.9))}


def _with_routes(change):
    def plant(engine):
        real = engine.stream

        def stream(self, prompts, sampling):
            for index, group in real(self, prompts, sampling):
                yield index, [replace(each, routes=change(each.routes)) for each in group]

        return {"stream": stream}

    return plant


FAULTS = {
    "swapped experts": (_swapped_experts, "experts 2 and 5 are swapped in model.layers.1."),
    "skipped sync": (_skipped_sync, "after an update: the weight sync was skipped"),
    "wrong temperature": (_wrong_temperature, "those of temperature 0.90, but rollout.temperature is 1"),
    "late routes": (_with_routes(lambda routes: np.roll(routes, 1, axis=0)), "routes are shifted by 1 token"),
    "early routes": (_with_routes(lambda routes: np.roll(routes, -1, axis=0)), "routes are shifted by 1 token"),
    "reversed layers": (_with_routes(lambda routes: routes[:, ::-1]), "routes are not this model's"),
}


def plant(name, engine, assign=setattr):
    for method, replacement in FAULTS[name][0](engine).items():
        assign(engine, method, replacement)
