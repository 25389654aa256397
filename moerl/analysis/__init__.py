"""What evaluations show: estimates, comparisons and promotion. None of it imports torch."""
