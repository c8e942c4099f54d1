"""From a Spec to the IR of the whole model on a padded batch: the inputs, each stack, and the head."""

from blockc.bundle.signature import ADAPTER_IDS, EXPERT_IDS, FORWARD, MEMORY, SEQUENCE
from blockc.frontend.weights import Parameters
from blockc.ir import ops
from blockc.ir.embeddings import build_embeddings
from blockc.ir.graph import Graph, Scope
from blockc.ir.head import build_head
from blockc.ir.layers import StackBuilder, Stream
from blockc.ir.nodes import NodeBuilder
from blockc.spec import model

_FLOAT, _INDEX = ops.Element.FLOAT, ops.Element.INDEX


def build_graph(spec: model.Spec, parameters: Parameters) -> Graph:
    nodes = NodeBuilder(parameters, len(spec.adapters))
    memory = None
    if spec.encoder:
        encoder = Scope(in_encoder=True)
        x, layout = build_embeddings(nodes, spec.encoder, encoder, MEMORY)
        memory = Stream(StackBuilder(nodes, spec.encoder, layout, None).build(encoder, x), layout)
    x, layout = build_embeddings(nodes, spec, Scope(), SEQUENCE)
    if not memory and (names := spec.memory_input_and_mask):
        states = nodes.input(names[0], _FLOAT, MEMORY, spec.width)
        mask = nodes.input(names[1], _INDEX, MEMORY)
        memory_layout = nodes.emit(Scope("memory.padding"), ops.LayoutFromMask(), mask)
        memory = Stream(nodes.emit(Scope("memory"), ops.Pack(), states, memory_layout), memory_layout)
    stack = StackBuilder(nodes, spec, layout, memory)
    x = stack.build(Scope(), x)
    outputs = [nodes.emit(Scope("last_hidden_state"), ops.Unpack(), x, layout)]
    if stack.expert_ids:
        ids = nodes.emit(Scope("routing"), ops.ConcatIds(), *stack.expert_ids)
        outputs.append(nodes.emit(Scope(EXPERT_IDS), ops.Unpack(), ids, layout))
    if spec.head:
        outputs.append(build_head(nodes, spec, spec.head, Stream(x, layout)))
    if spec.adapters:
        nodes.input(ADAPTER_IDS, _INDEX)
    return Graph(FORWARD, nodes.inputs, tuple(nodes.nodes), tuple(outputs), nodes.taps)
