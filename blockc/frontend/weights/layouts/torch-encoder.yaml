# The state dict of torch.nn.TransformerEncoder.
map:
  layers.{i}.attention.norm: layers.{i}.norm1
  layers.{i}.attention.query+key+value.weight: layers.{i}.self_attn.in_proj_weight
  layers.{i}.attention.query+key+value.bias: layers.{i}.self_attn.in_proj_bias
  layers.{i}.attention.output: layers.{i}.self_attn.out_proj
  layers.{i}.ffn.norm: layers.{i}.norm2
  layers.{i}.ffn.up: layers.{i}.linear1
  layers.{i}.ffn.down: layers.{i}.linear2
  final_norm: norm
