# yaml-language-server: $schema=schema.json
#
# The classic encoder block: pre-LayerNorm, multi-head attention with biases, a ReLU feed-forward.
# Its dropout acts in training only. masked.yaml is the same block with a mask for each call.
#
# It is torch.nn.TransformerEncoderLayer(512, 8, norm_first=True). To compile a trained stack of six:
#   blockc compile specs/classic.yaml --set layers=6 --weights encoder.pt
width: 512
layers: 1
block:
  norm: {kind: layer, placement: pre}
  attention: {heads: 8}
  ffn: {activation: relu, hidden: 2048}
training: {dropout: 0.1, ffn_dropout: 0.1, attention_dropout: 0.1}
