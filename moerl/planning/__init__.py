"""Where a job's parts go, and whether they fit there."""
