"""Whether RL is worth running on this data, reward and model."""
