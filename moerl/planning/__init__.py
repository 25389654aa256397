"""Planning a job before it starts: which GPUs its parts get, and whether they fit there.

Begin with `plan.make_plan`. It takes the GPUs and the parallel layout from `placement`, and the sizes of tensors from
`memory`. `timing` estimates how long a planned step takes. When a job does not fit, `search` finds the fastest settings
under which it would. `disk` sizes a run's files.
"""
