"""Advantages, policy losses and mismatch corrections, as pure functions."""
