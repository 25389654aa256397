"""Data: from a recipe's sources to problems, and from problems to token ids.

Begin with `problem`, then `readers`, which turns the rows of `tables` into problems with the help of `columns`,
`prompts`, `messages` and `choices`. `generated` makes problems without a file, and `dataset` stores and shuffles them.
`rendering` tokenizes them through `chat_template`, and `replies` finds the reasoning and the answer in a reply.
"""
