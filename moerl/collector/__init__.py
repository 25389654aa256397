"""Sampling: the engine protocol, the two engines, and the collector that grades what they return."""
