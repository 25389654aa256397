"""Problems, their prompts as token ids, and the sequences and batches made from them."""
