"""Methods that vLLM mixes into its workers, for its `/collective_rpc` route to call."""

from typing import Any

from moerl.fingerprints import Fingerprints, fingerprints


class Inspection:
    def moerl_fingerprints(self: Any) -> Fingerprints:
        # vLLM's own checksums depend on its layouts, so the trainer could not compute what they should be.
        return fingerprints(self.get_model().named_parameters())
