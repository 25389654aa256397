"""The order of training problems."""

import numpy as np

from moerl.seeds import derive_seed


class Stream[T]:
    """Endless shuffled epochs. A position names an item, so resuming needs one integer and no iterator."""

    def __init__(self, items: list[T], seed: int) -> None:
        self._items = items
        self._seed = seed
        self._epoch = -1
        self._order = np.empty(0, dtype=np.int64)

    def __getitem__(self, position: int) -> T:
        epoch, offset = divmod(position, len(self._items))
        if epoch != self._epoch:
            generator = np.random.default_rng(derive_seed(self._seed, "epoch", epoch))
            self._epoch, self._order = epoch, generator.permutation(len(self._items))
        return self._items[self._order[offset]]
