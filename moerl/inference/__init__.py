"""The samplers (rollout engines), which generate responses from the policy's weights.

Begin with `engine`, the interface. `transformers_engine` implements it in this process, with the cache and attention
of `decoding` and a CPU's `small_experts`. `vllm_engine` implements it as a client of vLLM servers. For those,
`vllm_command` builds the command line, `vllm_http` makes the requests, and `weight_sync` sends the weights and handles
sleep and wake. `kv_cache` sizes either engine's cache.
"""
