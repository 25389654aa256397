"""The collector, which samples responses, has them graded and packs them for the ranks.

`service` answers the ranks, `collector` makes a step's batch, and `episodes` plays each problem through the sampler.
"""
