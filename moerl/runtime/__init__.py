"""What all of a job's processes share."""
