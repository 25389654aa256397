"""What the trainer ranks run."""
