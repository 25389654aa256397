"""Checking a job, starting its processes, and watching them."""
