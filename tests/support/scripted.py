"""A sampler that says exactly what a test wants."""

import numpy as np

from moerl.inference.engine import Completion, Engine


class Scripted(Engine):
    def __init__(self, responses, version=0, missing_routes=0):
        self.responses, self.version, self.missing_routes, self.prompts = responses, version, missing_routes, []

    def stream(self, prompts, sampling):
        self.prompts += prompts
        for index, prompt in enumerate(prompts):
            yield index, [self._say(prompt, ids, sampling) for ids in self.responses[: sampling.count]]

    def _say(self, prompt, ids, sampling):
        ids = ids[: prompt.max_new_tokens]
        routes = np.tile([0, 1], (len(prompt.ids) + len(ids) - 1 - self.missing_routes, 2, 1))
        finish = "stop" if ids[-1] in sampling.stop_ids else "length"
        return Completion(
            ids, -0.25 * np.arange(len(ids), dtype=np.float32), routes, finish, np.full(len(ids), self.version)
        )
