"""Correctness rewards."""
