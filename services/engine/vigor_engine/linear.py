"""Linear layers through oneDNN, for float32 on an x86 CPU.

torch's default there is MKL, which is half as fast on AMD processors, and whose rounding of a row
depends on how many rows come with it.
"""

import platform

import torch


class _OneDnnLinear(torch.nn.Linear):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, self.in_features)
        if len(rows) == 1:
            # A lone row would go to another kernel, which rounds differently.
            return self.forward(rows.repeat(2, 1))[0].view(*inputs.shape[:-1], -1)
        output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self.weight, self.bias, "none", [], ""
        )
        return output


def use_onednn(model: torch.nn.Module) -> None:
    if not (torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")):
        return
    for module in model.modules():
        weight = module.weight if type(module) is torch.nn.Linear else None
        if weight is not None and weight.is_cpu and weight.dtype == torch.float32:
            module.__class__ = _OneDnnLinear
