"""The parts of a trainer rank, of which the loops in `moerl.tasks` are made.

`rollout_client` fetches a step's batches, `step` trains on them, and `update` computes one gradient.
"""
