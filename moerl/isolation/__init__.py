"""Isolation of code that may hang, crash or cheat: users' functions, and the programs that the model writes.

Begin with `pool`, whose `worker` processes run rewards and environments. `sandbox` runs the model's programs, and
`inside` holds the code that runs there with them.
"""
