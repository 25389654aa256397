"""Judging whether transformers, the trainer and the sampler are one model, and if not, why."""
