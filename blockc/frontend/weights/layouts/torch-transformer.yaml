# The state dict of torch.nn.Transformer.
base: torch-decoder
prefix: decoder.
map:
  encoder.layers.{i}.attention.norm: encoder.layers.{i}.norm1
  encoder.layers.{i}.attention.query+key+value.weight: encoder.layers.{i}.self_attn.in_proj_weight
  encoder.layers.{i}.attention.query+key+value.bias: encoder.layers.{i}.self_attn.in_proj_bias
  encoder.layers.{i}.attention.output: encoder.layers.{i}.self_attn.out_proj
  encoder.layers.{i}.ffn.norm: encoder.layers.{i}.norm2
  encoder.layers.{i}.ffn.up: encoder.layers.{i}.linear1
  encoder.layers.{i}.ffn.down: encoder.layers.{i}.linear2
  encoder.final_norm: encoder.norm
