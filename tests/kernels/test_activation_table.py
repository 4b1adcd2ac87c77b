"""The table of activations agrees with the device code and with torch."""

import pytest
import torch

from tilewright.spec.activation_table import ACTIVATIONS, GATES


def test_the_host_and_the_device_have_the_same_activations():
    pytest.importorskip("triton")
    from tilewright.kernels.activations import device_functions

    on_host, on_device = ACTIVATIONS.keys(), device_functions().keys() - {None}
    assert not on_host - on_device, f"add {on_host - on_device} to device_functions in kernels/activations.py"
    assert not on_device - on_host, f"add {on_device - on_host} to ACTIVATIONS in activation_table.py"


def test_no_name_has_two_meanings():
    assert len({*ACTIVATIONS, *GATES}) == 2 * len(ACTIVATIONS)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_slopes_are_those_of_the_function(name):
    definition, x = ACTIVATIONS[name], torch.linspace(-20, 20, 4001, dtype=torch.float64, requires_grad=True)
    (slopes,) = torch.autograd.grad(definition.forward(x).sum(), x)
    torch.testing.assert_close(definition.backward(torch.ones_like(x), x), slopes)
    assert slopes.abs().max() <= definition.steepest_slope
