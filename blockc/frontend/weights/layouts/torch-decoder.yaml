# The state dict of torch.nn.TransformerDecoder.
base: torch-encoder
map:
  layers.{i}.cross_attention.norm: layers.{i}.norm2
  layers.{i}.cross_attention.query+key+value.weight: layers.{i}.multihead_attn.in_proj_weight
  layers.{i}.cross_attention.query+key+value.bias: layers.{i}.multihead_attn.in_proj_bias
  layers.{i}.cross_attention.output: layers.{i}.multihead_attn.out_proj
  layers.{i}.ffn.norm: layers.{i}.norm3
