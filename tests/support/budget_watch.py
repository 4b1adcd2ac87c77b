"""Watch a call under a budget for wide launches, and for work that it leaves to torch."""

import contextlib

import pytest
from torch.autograd.profiler import profile

from tilewright.ops.autocast import BLOCK_MARKER

SMS = 3
EXEMPT = "not the call's own"
# These launch nothing themselves. One that has to copy does so by a further operation, which is seen.
HARMLESS = {
    f"aten::{name}"
    for names in (
        "empty empty_like empty_strided new_empty resize_ detach detach_ alias lift_fresh to contiguous",
        "view _unsafe_view view_as reshape _reshape_alias flatten unflatten as_strided expand squeeze unsqueeze",
        "permute transpose mT t select slice narrow unbind split_with_sizes resolve_conj resolve_neg",
        "sym_size sym_stride sym_numel item _local_scalar_dense",  # Dynamo keeps floats in CPU tensors
    )
    for name in names.split()
}
on_one_backend = pytest.mark.parametrize(
    "target", ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


class Watch:
    def __init__(self):
        self.ctas = []

    @contextlib.contextmanager
    def torch_kernels(self):
        """Yields a set, which ends up with their names. Unlike a dispatch mode, the profiler sees into operators."""
        names = set()
        self.ctas.clear()
        with profile() as profiled:
            yield names
        for event in profiled.function_events:
            outer = event
            while outer is not None and outer.name not in (EXEMPT, BLOCK_MARKER):
                outer = outer.cpu_parent
            if outer is None and event.name.startswith("aten::") and event.name not in HARMLESS:
                names.add(event.name)

    @contextlib.contextmanager
    def budget(self, sms=SMS):
        with self.torch_kernels() as names:
            yield
        assert names == set()
        assert 0 < max(self.ctas) <= sms


def with_torch_products(test):
    return on_one_backend(pytest.mark.usefixtures("torch_products")(test))
