"""Rewards: what a response earns for correctness and from the gated auxiliary rewards.

Begin with `grader`, which runs the rewards in worker processes and combines their scores. A reward takes a `Sample`
and returns a `Score` (both in `sample`). It is either the user's (`user_function`) or built in (`built_in`, with the
two large ones in `mathematics` and `code`). `audit` holds the checks of `moerl audit`.
"""
