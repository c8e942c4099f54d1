"""What a layer adds to its attention scores by the distance between two tokens."""

import numpy as np

from blockc.frontend.weights import Weight
from blockc.ir import ops
from blockc.ir.folded import ProjectedPositions
from blockc.ir.graph import Scope
from blockc.ir.nodes import NodeBuilder
from blockc.ir.tables import AlibiSlopes
from blockc.spec import model
from blockc.spec.buckets import bias_buckets, disentangled_rows


def position_bias(nodes: NodeBuilder, scope: Scope, layer: model.Layer, limit: int) -> ops.Bias | None:
    spec = layer.attention
    if bias := spec.relative_bias:
        rows = bias_buckets(bias, spec.causal, _behind(bias.distance, limit))
        return ops.Relative(tuple(rows.tolist()), nodes.parameters[f"{scope}.relative_bias.weight"])
    if spec.disentangled:
        return _disentangled(nodes, scope, layer, spec.disentangled, limit)
    return ops.Alibi(AlibiSlopes(spec.heads)) if spec.alibi else None


def _disentangled(
    nodes: NodeBuilder, scope: Scope, layer: model.Layer, spec: model.Disentangled, limit: int
) -> ops.Disentangled:
    table = nodes.parameters[f"{scope}.relative_positions.weight"]
    norm = nodes.norm_op(scope / "relative_norm", layer.norm) if spec.norm else None

    def projected(name: str) -> Weight | None:
        if name not in spec.terms.projections:
            return None
        projection = nodes.linear_op(scope / (f"position_{name}" if spec.separate else name))
        return ProjectedPositions(table, norm, projection, layer.attention.heads, layer.attention.head_size)

    rows = disentangled_rows(spec, _behind(spec.distance, limit))
    return ops.Disentangled(tuple(rows.tolist()), projected("key"), projected("query"))


def _behind(distance: int, limit: int) -> np.ndarray:
    """How far each key lies before a query, for all keys up to where the row of a table stops changing."""
    reach = min(distance + 1, limit)
    return np.arange(reach, -reach - 1, -1)
