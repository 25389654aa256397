"""Statistics of held-out evaluations. Nothing here imports torch.

Begin at evaluation.py, which summarises one evaluation. comparison.py compares several, and judges promotion.
"""
