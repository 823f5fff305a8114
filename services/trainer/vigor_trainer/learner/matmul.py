"""Float32 products on a CPU through oneDNN, which on AMD cores is twice as fast as torch's MKL."""

import functools
import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T, without a gradient."""
    if _HAS_ONEDNN and left.is_cpu and left.dtype == torch.float32:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
        return result
    return F.linear(left, right)


def speed_up_linear_layers(model: nn.Module) -> None:
    """For a float32 model on a CPU."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = functools.partial(_forward, module)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    outputs: Tensor = _Linear.apply(inputs, layer.weight)  # type: ignore[no-untyped-call]
    return outputs if layer.bias is None else outputs + layer.bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        of_inputs, of_weight = ctx.needs_input_grad
        rows, grad_rows = inputs.reshape(-1, weight.shape[1]), grad.reshape(-1, weight.shape[0])
        return (
            product(grad, weight.T) if of_inputs else None,
            product(grad_rows.T, rows.T) if of_weight else None,
        )
