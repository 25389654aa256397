"""The MoE block. `layer` joins its parts: the `router`, the `dispatch` of tokens among ranks, and the `experts`."""
