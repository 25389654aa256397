"""The supervisor: the process that the user starts, which checks a job, starts its processes and watches them.

Begin at `main.supervising`. It checks the job in `preflight`, and starts this machine's processes through `node`.
"""
