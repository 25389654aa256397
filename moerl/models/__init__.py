"""What moerl knows about a model without running it: its shape, its weights' names, and its files.

Begin with `spec.ModelSpec`. A module in `families` translates transformers' config into an `Architecture`, which is a
list of `blocks`. From that, `decoder` lists every weight as a `weight_map.Weight`. `sources` finds a model, and
`hf_folder` reads and writes it. `quantised` has the formats that are dequantised on reading, and `carried` the parts
that are exported but not trained. `adapters` describes LoRA's matrices, and `peft_adapter` exports them. `card` writes
an export's model card, and `checkpoint_folder` has what a checkpoint says of its model.
"""
