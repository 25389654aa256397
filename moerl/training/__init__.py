"""Packing, the update, and the loops around it."""
