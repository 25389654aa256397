"""Statistics of held-out evaluations, and the reading of stored responses. Nothing here imports torch.

Begin at evaluation.py, which summarises one evaluation. comparison.py compares several, and judges promotion, and
format_split.py says how much of a gain is answer format. responses.py and search.py read and find stored responses.
"""
