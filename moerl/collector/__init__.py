"""The collector, which samples responses, has them graded and packs them for the ranks.

`service` answers the ranks, `collector` makes a step's batch, and `runner` plays each problem through the sampler. An
agent reaches the sampler through the `gateway`, and its `conversation` records the tokens.
"""
