"""`GroupedLinear`, with TransformerEngine's arguments, attributes and checkpoints."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tilewright.compat.transformer_engine.cpp_extensions import refuse_quantized
from tilewright.compat.transformer_engine.gradients import GroupedProduct, LayerCall
from tilewright.nn.options import check_sizes
from tilewright.ops.aliasing import check_apart
from tilewright.ops.bypass import PLAIN_TYPES
from tilewright.ops.checks import check_same_dtype, check_tensor
from tilewright.runtime import budgets
from tilewright.spec.problem import INPUT_DTYPES, MAX_LISTED

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_DEFAULT_INIT = functools.partial(nn.init.normal_, std=0.023)


class GroupedLinear(nn.Module):
    """A linear layer for each group of rows, with the parameters `weight0`, `bias0`, `weight1` and so on.

    Args:
        fuse_wgrad_accumulation: Add each weight's gradient to its attribute `main_grad`, which may be fp32, in place
            of `grad`.
        tp_group, tp_size, parallel_mode: `"column"` divides `out_features` among the ranks, and `"row"` divides
            `in_features`. The layer sends nothing. Its weights are then shares, as those of `tw.nn`'s parallel
            layers are.
        get_rng_state_tracker, rng_tracker_name: The weights are drawn within that tracker's `fork`.
        init_method: Fills a weight. By default from a normal distribution of deviation 0.023.
        return_bias: Leave the biases unadded, and return `(result, biases)`.
        delay_wgrad_compute: Leave the parameters' gradients to `backward_dw`.
        ub_overlap_rs, ub_overlap_ag, single_grouped_weight, single_grouped_bias: They must be False.
        sequence_parallel, ub_name, save_original_input, name, use_grouped_tensor: No effect.
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Callable[[Tensor], Any] | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: torch.device | str = "cuda",
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        super().__init__()
        check_sizes(num_gemms=num_gemms, in_features=in_features, out_features=out_features)
        _refuse_overlap(ub_overlap_rs=ub_overlap_rs, ub_overlap_ag=ub_overlap_ag)
        _refuse_stacking(single_grouped_weight=single_grouped_weight, single_grouped_bias=single_grouped_bias)
        self.params_dtype = torch.get_default_dtype() if params_dtype is None else params_dtype
        self.tp_group, self.tp_size = tp_group, tp_size if tp_group is None else tp_group.size()
        _check_parameters(num_gemms, self.params_dtype, bias, self.tp_size)
        self.out_features, self.in_features = _own_shape(out_features, in_features, parallel_mode, self.tp_size)
        self.num_gemms, self.parallel_mode, self.name = num_gemms, parallel_mode, name
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.use_bias, self.return_bias = bias, return_bias
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.init_method = init_method
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self._postponed: deque[Callable[[], None]] | None = deque() if delay_wgrad_compute else None
        self._wgrad_hooks: list[Callable[[], Any]] = []
        # What TransformerEngine saves without fp8.
        self._fp8_state: Any = torch.empty(0, dtype=torch.uint8, device="cpu")
        # Megatron's checkpoints read these.
        self.fp8 = self.fp8_calibration = False
        self.fp8_meta: dict[str, Any] = {"fp8_checkpoint": False}

        empty = functools.partial(torch.empty, dtype=self.params_dtype, device=device)
        for group in range(num_gemms):
            setattr(self, f"weight{group}", nn.Parameter(empty(self.out_features, self.in_features)))
            setattr(self, f"bias{group}", nn.Parameter(empty(self.out_features)) if bias else empty(0))
        self.reset_parameters()

    @torch.compiler.disable
    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, list[Tensor]]:
        """Multiply each group's rows by its weight.

        Args:
            inp: `[..., in_features]`, with the groups' rows in order.
            m_splits: How many rows each group has. A tensor on the GPU is never read by the host.
            is_first_microbatch: If true, the backward pass overwrites `main_grad`.
            out, dgrad_out: Matrices that receive the result and the gradient of `inp`. With either, `inp` may end in
                rows of no group, which give zeros.
        """
        weights, biases = self._each("weight"), self._each("bias")
        dtype = _activation_dtype(inp, weights[0])
        x = (inp if inp.dim() == 2 else inp.reshape(-1, self.in_features)).to(dtype)
        _check_buffer("out", out, x, self.out_features)
        _check_buffer("dgrad_out", dgrad_out, x, self.in_features)
        _check_input_survives(dgrad_out, x, weights)
        call = LayerCall(
            weights,
            biases if self.use_bias and not self.return_bias else [],
            _sizes_of(m_splits, self.num_gemms, len(x), is_padded=out is not None or dgrad_out is not None),
            out,
            dgrad_out,
            self.fuse_wgrad_accumulation,
            bool(is_first_microbatch),
            self._postponed,
            budgets.enclosing(),
        )
        if self.need_backward_dw():
            _check_leaves("weight", () if call.into_main_grad else call.weights)
            _check_leaves("bias", call.biases)
        y = GroupedProduct.apply(call, x, *call.weights, *call.biases)
        y = y if inp.dim() == 2 else y.view(*inp.shape[:-1], self.out_features)
        return (y, [bias.to(dtype) for bias in biases]) if self.return_bias else y

    def need_backward_dw(self) -> bool:
        return self._postponed is not None

    def backward_dw(self) -> None:
        """Add the parameters' gradients from the oldest backward pass that has left them, if any, and run the hooks."""
        if self._postponed:
            self._postponed.popleft()()
            for hook in self._wgrad_hooks:
                hook()

    def register_wgrad_accumulation_and_reduce_hooks(
        self, wgrad_accumulation_and_reduce_hook: Callable[[], Any]
    ) -> None:
        """Have `backward_dw` call the hook, as autograd's own hooks run before the gradients exist."""
        self._wgrad_hooks.append(wgrad_accumulation_and_reduce_hook)

    def set_tensor_parallel_group(self, tp_group: ProcessGroup | None) -> None:
        self.tp_group = tp_group
        self._track_shares()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._track_shares([name])

    @torch.no_grad()
    def reset_parameters(self, defer_init: bool = False) -> None:
        """Fill the parameters, unless they are on the meta device or that is deferred."""
        self._mark_parameters()
        weights = self._each("weight")
        if defer_init or weights[0].is_meta:
            return
        for weight, bias in zip(weights, self._each("bias"), strict=True):
            with self._forked_rng():
                (self.init_method or _DEFAULT_INIT)(weight)
            bias.zero_()

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Megatron calls it as a checkpoint loads. Without fp8 there is nothing to set up."""

    def get_extra_state(self) -> Any:
        return copy.deepcopy(self._fp8_state)

    def set_extra_state(self, state: Any) -> None:
        """Keep TransformerEngine's fp8 scales for the next checkpoint. They are not used, and never unpickled."""
        self._fp8_state = copy.deepcopy(state)

    def extra_repr(self) -> str:
        sizes = f"num_gemms={self.num_gemms}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.use_bias}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._track_shares()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self._is_divided() and dist.is_initialized() and not keep_vars:
            _check_shares_known(self.tp_group, self.tp_size, self.parameters())
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **keywords: Any) -> None:
        """Also take checkpoints with one stacked `weight` or `bias`, and exports that have lost the extra state."""
        for kind in ("weight", "bias"):
            stack = state_dict.pop(prefix + kind, ())
            state_dict.update({f"{prefix}{kind}{group}": member for group, member in enumerate(stack)})
        state_dict.setdefault(f"{prefix}_extra_state", self._fp8_state)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **keywords)

    def _is_divided(self) -> bool:
        return self.parallel_mode is not None and self.tp_size > 1

    def _track_shares(self, names: Sequence[str] | None = None) -> None:
        """Mark the weights as shares, after whatever may have replaced them. A divided layer has no biases."""
        if self._is_divided() and self.tp_group is not None:
            from tilewright.nn.share_states import track  # late, as DTensor loads torch's compiler

            for parameter in self.parameters() if names is None else map(self._parameters.get, names):
                if parameter is not None and type(parameter) in PLAIN_TYPES:
                    track(parameter, self.tp_group.group_name, int(self.parallel_mode == "row"))

    def _each(self, kind: str) -> list[Tensor]:
        return [getattr(self, f"{kind}{group}") for group in range(self.num_gemms)]

    def _forked_rng(self) -> contextlib.AbstractContextManager[Any]:
        if self.get_rng_state_tracker is None:
            return contextlib.nullcontext()
        tracker = self.get_rng_state_tracker()
        return tracker.fork(self.rng_tracker_name) if self.rng_tracker_name else tracker.fork()

    def _mark_parameters(self) -> None:
        """Give the parameters the attributes by which Megatron shards, clips and reduces them."""
        dim = int(self.parallel_mode == "row")
        sharded = {"tensor_model_parallel": True, "partition_dim": dim, "partition_stride": 1}
        replicated = {"sequence_parallel": self.sequence_parallel} if self.parallel_mode == "row" else {}
        of_bias = sharded if self.parallel_mode == "column" else replicated
        delayed = {"skip_backward_post_hook": True} if self.need_backward_dw() else {}
        for weight, bias in zip(self._each("weight"), self._each("bias"), strict=True):
            vars(weight).update(sharded | delayed)
            # A bias that is returned gets its gradient from autograd, and at once.
            vars(bias).update(of_bias | ({} if self.return_bias else delayed))


def _refuse_overlap(**flags: bool) -> None:
    for name, is_set in flags.items():
        if is_set:
            raise ValueError(f"{name}=True has nothing to overlap, as GroupedLinear sends nothing; pass False")


def _refuse_stacking(**flags: bool) -> None:
    for name, is_set in flags.items():
        if is_set:
            raise ValueError(
                f"{name}=True is not supported; pass False, which loads the same checkpoints, "
                "or use tw.nn.GroupedLinear, whose parameters are stacked"
            )


def _check_parameters(num_gemms: int, dtype: torch.dtype, bias: bool, tp_size: int) -> None:
    if num_gemms > MAX_LISTED:
        raise ValueError(f"num_gemms={num_gemms} is not supported; pass 1 to {MAX_LISTED}, or use tw.nn.GroupedLinear")
    if dtype not in INPUT_DTYPES:
        raise TypeError(f"params_dtype={dtype} is not supported; use torch.bfloat16, torch.float16 or torch.float32")
    if bias and tp_size > 1:
        raise ValueError(
            f"bias=True with tp_size={tp_size} is not supported, as the layer does not combine the ranks' results; "
            "pass bias=False, and add the bias once you have combined them"
        )


def _own_shape(out_features: int, in_features: int, parallel_mode: str | None, tp_size: int) -> tuple[int, int]:
    """The shape of a weight on this rank."""
    if parallel_mode is None:
        return out_features, in_features
    if parallel_mode not in ("column", "row"):
        raise ValueError(f"parallel_mode={parallel_mode!r} is unknown; use 'column', 'row' or None")
    name, size = ("out_features", out_features) if parallel_mode == "column" else ("in_features", in_features)
    if tp_size < 1 or size % tp_size:
        raise ValueError(f"{name}={size} cannot be divided among tp_size={tp_size} ranks; pass a multiple of it")
    return (size // tp_size, in_features) if parallel_mode == "column" else (out_features, size // tp_size)


def _check_shares_known(tp_group: object, tp_size: int, parameters: Iterable[Tensor]) -> None:
    """Refuse a state_dict that cannot mark its shares, as a distributed checkpoint would keep one rank's for all."""
    cause = f"with tp_size={tp_size} the ranks hold different weights, and a state_dict cannot say which are this one's"
    if tp_group is None:
        raise ValueError(f"{cause}; pass tp_group, or call set_tensor_parallel_group")
    if any(hasattr(parameter, "device_mesh") for parameter in parameters):
        raise ValueError(f"{cause} once they are DTensors; pass them to fully_shard as ignored_params")


def _activation_dtype(inp: Tensor, weight: Tensor) -> torch.dtype:
    """The dtype that the products run in, once `inp` is checked."""
    refuse_quantized("inp", inp)
    check_tensor("inp", inp, INPUT_DTYPES, weight, "weight0")
    if inp.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"inp has shape {list(inp.shape)}; pass rows of in_features={weight.shape[1]} values")
    if not inp.is_meta and torch.is_autocast_enabled(inp.device.type):
        return torch.get_autocast_dtype(inp.device.type)
    check_same_dtype("inp", inp, "weight0", weight)
    return inp.dtype


def _check_buffer(name: str, buffer: Tensor | None, x: Tensor, width: int) -> None:
    if buffer is None:
        return
    check_tensor(name, buffer, (x.dtype,), x, "inp")
    if buffer.shape != (len(x), width):
        raise ValueError(f"{name} has shape {list(buffer.shape)}; pass shape {[len(x), width]}")
    if buffer.requires_grad:
        raise ValueError(f"{name} has requires_grad=True, and would be overwritten; pass {name}.detach()")


def _check_input_survives(dgrad_out: Tensor | None, x: Tensor, weights: Sequence[Tensor]) -> None:
    """Refuse a `dgrad_out` that overlaps the input, which the weights' gradients read after it is written."""
    if dgrad_out is None or x.is_meta or not (x.requires_grad and torch.is_grad_enabled()):
        return
    if any(weight.requires_grad for weight in weights):
        check_apart("dgrad_out", dgrad_out, (x,), ("inp",))


def _check_leaves(kind: str, parameters: Sequence[Tensor]) -> None:
    """Refuse computed parameters: `backward_dw` comes after autograd, so their gradients would reach no leaf."""
    for group, parameter in enumerate(parameters):
        if not parameter.is_leaf:
            raise ValueError(
                f"{kind}{group} is computed from other tensors, which a delayed gradient cannot reach; "
                "pass delay_wgrad_compute=False"
            )


def _sizes_of(m_splits: Sequence[int] | Tensor, groups: int, rows: int, is_padded: bool) -> list[int] | Tensor:
    """The groups' sizes: a checked list, or a tensor on the GPU, whose values cannot be checked without a sync."""
    if not isinstance(m_splits, Sized):
        raise TypeError(f"m_splits has type {type(m_splits).__name__}; pass a list or a tensor of counts of rows")
    shape = list(m_splits.shape) if isinstance(m_splits, Tensor) else [len(m_splits)]
    if shape != [groups]:
        raise ValueError(f"m_splits has shape {shape}, and num_gemms={groups}; pass a count of rows for each group")
    if isinstance(m_splits, Tensor):
        if m_splits.is_floating_point():
            raise TypeError(f"m_splits has dtype {m_splits.dtype}; pass integers")
        if not m_splits.is_cpu:
            return m_splits if m_splits.dtype == torch.int32 else m_splits.long()
        m_splits = m_splits.tolist()
    try:
        sizes = [operator.index(size) for size in m_splits]
    except TypeError:
        raise TypeError(f"m_splits={m_splits!r} holds other values than integers; pass counts of rows") from None
    if min(sizes) < 0 or sum(sizes) > rows or (sum(sizes) < rows and not is_padded):
        raise ValueError(f"m_splits={sizes} does not share out the {rows} rows of inp; pass counts that add up to them")
    return sizes
