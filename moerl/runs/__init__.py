"""The run directory: manifest, metrics, records and checkpoints on disk."""
