"""Running code that may hang, crash or cheat: users' functions in workers, and the model's programs in a sandbox."""
