"""From the last hidden state to the head's output."""

from blockc.bundle.signature import PROMPT_LENGTHS
from blockc.ir import ops
from blockc.ir.embeddings import packed_input
from blockc.ir.graph import Scope
from blockc.ir.layers import Stream
from blockc.ir.nodes import NodeBuilder
from blockc.spec import model
from blockc.spec.model import HeadKind, Pool
from blockc.spec.parameters import dense_names

_SCOPE = Scope("head")


def build_head(nodes: NodeBuilder, spec: model.Spec, head: model.Head, states: Stream) -> str:
    x = _pooled(nodes, spec, head, states) if head.pools_first else states.tokens
    layout = None if head.pools_first else states.layout
    x = nodes.norm(_SCOPE / "input_norm", head.input_norm, x)
    x = nodes.scaled(_SCOPE / "scale", head.scale, x)
    for index, dense in enumerate(head.dense):
        x = _dense(nodes, index, dense, x, layout)
    if head.normalize:
        x = nodes.emit(_SCOPE / "normalize", ops.L2Normalize(), x)
    if head.dimensions:
        x = nodes.emit(_SCOPE / "dimensions", ops.Truncate(head.dimensions), x)
    if head.output:
        logits = _logits(nodes, head.output, x, layout, head.yes_token)
        if head.no_token is not None:
            against = nodes.scaled(_SCOPE / "no", -1.0, _logits(nodes, head.output, x, layout, head.no_token))
            logits = nodes.emit(_SCOPE / "difference", ops.Add(), logits, against)
        x = logits
    if head.kind is HeadKind.SPLADE:
        # The logarithm rises with its argument, so it need only be taken of each maximum.
        x = nodes.emit(
            _SCOPE / "saturate", ops.Log1pRelu(), _pooled(nodes, spec, head, Stream(x, states.layout))
        )
    return nodes.emit(Scope(head.result), ops.ClearEmpty() if head.pool else ops.Unpack(), x, states.layout)


def _pooled(nodes: NodeBuilder, spec: model.Spec, head: model.Head, x: Stream) -> str:
    assert head.pool
    skips = []
    if head.pool.finds_a_token:
        ids = str(packed_input(spec, Scope()))
        skips.append(nodes.emit(_SCOPE / "position", ops.FindToken(head.end_token), ids, x.layout))
    if head.skips_prompt:
        skips.append(nodes.input(PROMPT_LENGTHS, ops.Element.INDEX))
    leading = spec.patches.leading if spec.patches and head.pool is Pool.PATCH_MEAN else 0
    return nodes.emit(_SCOPE / "pool", ops.Pool(head.pool.reduction, leading), *x, *skips)


def _dense(nodes: NodeBuilder, index: int, dense: model.Dense, x: str, layout: str | None) -> str:
    product, residual, norm = (_SCOPE / name for name in dense_names(index))
    result = nodes.linear(product, x, layout)
    if dense.activation:
        result = nodes.emit(product / "activation", ops.Activate(dense.activation), result)
    if dense.residual:
        x = nodes.linear(residual, x, layout) if f"{residual}.weight" in nodes.parameters else x
        result = nodes.emit(product / "sum", ops.Add(), result, x)
    return nodes.norm(norm, dense.norm, result)


def _logits(
    nodes: NodeBuilder, output: model.Projection, x: str, layout: str | None, only: int | None
) -> str:
    x = nodes.linear(_SCOPE / "output", x, layout, only)
    scope = _SCOPE / ("softcap" if only is None else f"softcap.{only}")
    return nodes.emit(scope, ops.SoftCap(output.softcap), x) if output.softcap else x
