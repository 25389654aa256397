"""The parts of the benchmarks.

For tools/benchmark.py, begin with `workload`. `turns` runs the contenders, which are `moerl_run` and `trl_run`.
`whole_job` serves tools/overlap_benchmark.py and the GPU suite.
`slow_tools` and `slow_agent` are the environments of tools/agent_benchmark.py.
"""
