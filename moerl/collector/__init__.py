"""The collector, which samples responses, has them graded and packs them for the ranks.

`main` is its process, `collector` makes a step's batch, and `episodes` plays each problem through the sampler.
"""
