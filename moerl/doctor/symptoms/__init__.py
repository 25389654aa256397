"""One function for each symptom of docs/troubleshooting.md. Each returns a finding, or None."""
