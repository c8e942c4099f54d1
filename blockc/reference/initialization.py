"""The initial values of a model's parameters."""

import torch
from torch import nn

from blockc.reference import Transformer
from blockc.spec import Spec
from blockc.spec.model import Initialisation
from blockc.spec.parameters import is_table


@torch.no_grad()
def initialise(model: Transformer) -> None:
    """Norms and LayerScale keep their ones and zeros. A tied matrix is drawn once, as an embedding table."""
    spec = model.spec
    for name, parameter in model.named_parameters():
        *scope, module, role = name.split(".")
        if role == "bias":
            parameter.zero_()
        elif is_table(name) and module not in ("patch", "norm", "projection"):
            parameter.normal_(0, spec.width**-0.5)
        elif parameter.ndim > 1:
            if spec.training.init is Initialisation.XAVIER:
                nn.init.xavier_uniform_(parameter)
            else:
                nn.init.kaiming_uniform_(parameter, nonlinearity="relu")
            parameter.mul_(_gain(spec, scope, module))


def _gain(spec: Spec, scope: list[str], module: str) -> float:
    if "layers" not in scope:
        return 1.0
    if "adapter" in scope:
        return float(module == "down")  # `up` starts at zero, so that the adapter adds nothing
    stack = spec.encoder if spec.encoder and scope[0] == "encoder" else spec
    layer = stack.layers[int(scope[scope.index("layers") + 1])]
    deepnorm = 1.0 if module.endswith(("query", "key", "router")) else layer.initial_gain
    return deepnorm * (spec.training.output_gain if module in ("output", "down") else 1.0)
