"""The product of a linear layer, which must take whatever `F.linear` takes."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tilewright.nn import shortcut
from tilewright.nn.options import Keywords
from tilewright.ops.bypass import PLAIN_TYPES
from tilewright.ops.products import linear
from tilewright.runtime import budgets
from tilewright.spec.problem import INPUT_DTYPES, dtype_name

# These stand for plain tensors while a graph is traced.
_TRACED_TYPES = (FakeTensor, FunctionalTensor)


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None, keywords: Keywords, memory: shortcut.Memory | None = None
) -> Tensor:
    if not keywords and not is_dynamo_compiling() and shortcut.applies(x, weight, bias, memory):
        return F.linear(x, weight, bias)
    obstacle = _obstacle_in("input", x) or _obstacle_in("weight", weight)
    if obstacle is None and bias is not None:
        obstacle = _obstacle_in("bias", bias) or _obstacle_in_shape(bias, weight)
    if obstacle is None and forward_ad._current_level >= 0:
        obstacle = "forward-mode derivatives are on"
    if obstacle is None:
        return linear(x, weight, bias, **keywords)
    check_torch_will_do(x, keywords, obstacle)
    return F.linear(x, weight, bias)


def _obstacle_in(name: str, tensor: Tensor) -> str | None:
    """A subclass, such as a DTensor or a quantised weight, has rules for torch's product and none for ours."""
    if type(tensor) not in PLAIN_TYPES and type(tensor) not in _TRACED_TYPES:
        return f"the {name} is a {type(tensor).__name__}"
    if tensor.dtype not in INPUT_DTYPES:
        return f"the {name} has dtype {dtype_name(tensor.dtype)}"
    if tensor.is_nested or tensor.layout != torch.strided:
        return f"the {name} is nested or sparse"
    return None


def _obstacle_in_shape(bias: Tensor, weight: Tensor) -> str | None:
    """Torch broadcasts a bias."""
    return None if bias.shape == weight.shape[:1] else "the bias is not one value for each output feature"


def check_torch_will_do(x: Tensor, keywords: Keywords, obstacle: str) -> None:
    cause = f"{obstacle}, so only torch can run this layer"
    for name, value in keywords.items():
        if (name, value) != ("backend", "torch"):
            raise ValueError(f"{cause}, and it cannot keep to {name}={value!r}; leave {name} unset for this layer")
    sms = budgets.enclosing()
    if sms is not None and x.is_cuda and sms < torch.cuda.get_device_properties(x.device).multi_processor_count:
        raise ValueError(f"{cause}, and it cannot keep to tw.sm_budget({sms}); use tw.partition_sms, which confines it")
