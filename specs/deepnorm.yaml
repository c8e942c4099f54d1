# yaml-language-server: $schema=schema.json
# DeepNorm (arXiv 2203.00555): post-norm with the skip path scaled up, so that deep stacks train.
width: 64
layers: 24  # alpha = 48^(1/4), and the initial gain beta = 192^(-1/4), follow from this
block:
  norm: {placement: deepnorm}
  attention: {heads: 4}
limits: {sequence: 256}
