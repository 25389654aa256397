"""Isolation of code that may hang, crash or cheat: users' functions, and the programs that the model writes.

Begin with `pool`, whose `worker` processes run one reward at a time. `coroutines` runs episodes and async rewards by
the hundred, in `coroutine_worker` processes at the end of a `channel`. `process` has what the two pools share.
`sandbox` runs the model's programs, and `inside` holds the code that runs there with them.
"""
