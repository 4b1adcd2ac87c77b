"""`tw.nn.Linear`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from tilewright.nn.options import describe, keywords_of
from tilewright.nn.projection import project
from tilewright.nn.shortcut import Memory
from tilewright.spec.plan import Grid, Plan


class Linear(nn.Linear):
    """`torch.nn.Linear`, with the same parameters and initialisation, on `tw.linear`.

    The keywords after `dtype` are those of `tw.linear`. With none of them set, the layer is plain `F.linear` wherever
    torch would run its products anyway, and on tensors that only torch takes, such as float64 ones.

    Example:
        >>> Linear(8, 3)(torch.randn(5, 8)).shape
        torch.Size([5, 3])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        precision: str | None = None,
        sms: int | None = None,
        schedule: str | Grid | Plan = "auto",
        batch_invariant: bool = False,
        backend: str = "auto",
    ) -> None:
        keywords = keywords_of(sms, schedule, batch_invariant, backend, precision)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._matmul_keywords = keywords
        self._shortcut_memory = Memory()

    def forward(self, input: Tensor) -> Tensor:
        # `self.weight` is found only after a failed look-up, and the time saved here pays for the shortcut's tests.
        # Parametrisations, pruning and subclasses may keep it elsewhere.
        own = self._parameters
        if type(self) is Linear and "weight" in own and "bias" in own:
            return project(input, own["weight"], own["bias"], self._matmul_keywords, self._shortcut_memory)  # type: ignore[arg-type]
        return project(input, self.weight, self.bias, self._matmul_keywords)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {describe(self._matmul_keywords)}"
