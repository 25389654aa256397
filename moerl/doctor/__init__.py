"""What broke in a run, from its files alone. None of it imports torch."""
