"""What a response earns: correctness, auxiliary rewards and their gates."""
