"""How the experts of a transformers model are recognised, without importing transformers."""

from __future__ import annotations

from typing import Any

from torch import nn

IMPLEMENTATION = "tilewright"
"""The `experts_implementation` that `tilewright.compat.transformers` registers."""


def follows_interface(module: Any) -> bool:
    """True for experts whose class has the decorator `use_experts_implementation`, which sets these attributes."""
    own = vars(module)
    return "has_gate" in own and "is_transposed" in own and hasattr(own.get("config"), "_experts_implementation")


def runs_elsewhere(module: Any) -> bool:
    """True for experts that follow the interface, and are set to another implementation than ours."""
    return follows_interface(module) and module.config._experts_implementation != IMPLEMENTATION


def bypasses_interface(name: str, module: nn.Module) -> bool:
    """True for experts with code of their own, as in Llama-4. Only their names tell them from other modules."""
    named_so = name.rpartition(".")[2] == "experts" or type(module).__name__.endswith(("Experts", "MoE"))
    return named_so and not any(map(follows_interface, module.modules()))
