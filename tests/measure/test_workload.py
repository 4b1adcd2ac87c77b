"""A workload's tensors and checks, and the race that every measurement goes through."""

import pytest
import torch

from tilewright.measure.baselines import loop_baseline
from tilewright.measure.timing import in_turns, race
from tilewright.measure.workload import Workload
from tilewright.shapes import Shape

GROUPS = Shape(0, 9, 8, 16, groups=3, bias=True, residual=True)
SIZES = (4, 0, 5)


def test_an_allocator_makes_every_tensor_and_may_choose_its_layout():
    def stepped(name, spec):
        made[name] = torch.empty(*spec.shape, 2, dtype=spec.dtype)[..., 0]
        return made[name]

    made = {}
    workload = Workload(Shape(0, 5, 8, 16, "int8", bias=True, residual=True, preact=True, scale_a="row", scale_b="row"))
    tensors = workload.allocate(stepped)
    assert {name: id(each) for name, each in tensors._asdict().items() if each is not None} == {
        name: id(each) for name, each in made.items()
    }
    workload.fill(tensors, torch.Generator().manual_seed(0))
    workload.verify(workload.run, tensors)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("pass_name", ["forward", "dgrad", "wgrad"])
def test_a_call_that_adds_to_its_output_twice_fails(pass_name, listed):
    workload = Workload(GROUPS._replace(pass_name=pass_name), SIZES, in_place=True, listed=listed)
    tensors = workload.operands("cpu")
    assert tensors.c is tensors.out and isinstance(tensors.a, list) == listed
    workload.verify(workload.run, tensors)
    with pytest.raises(AssertionError, match="in out, group 0"):
        workload.verify(lambda each: [workload.run(each), workload.run(each)], tensors)


def test_a_baseline_is_held_to_each_group_however_small():
    workload = Workload(GROUPS._replace(m=5000), (4999, 0, 1))
    tensors, loop = workload.operands("cpu"), loop_baseline(workload).run
    workload.verify_baseline(loop, tensors)
    with pytest.raises(AssertionError, match="away from float64"):
        workload.verify_baseline(lambda each: loop(each).index_fill(0, torch.tensor([4999]), 0), tensors)


@pytest.mark.parametrize(("checks_twice", "kept"), [(False, ["good", "wears out"]), (True, ["good"])])
def test_a_race_times_only_those_that_pass(checks_twice, kept):
    timed = []

    def fault_of(name):
        return "wrong" if name == "bad" or (name == "wears out" and timed) else None

    def time_all(names):
        timed.extend(names)
        return dict.fromkeys(names, 1.0)

    times, faults = race(["good", "bad", "wears out"], fault_of, time_all, checks_twice)
    assert (timed, list(times)) == (["good", "wears out"], kept)
    assert faults.keys() == {"good", "bad", "wears out"} - set(kept)


def test_each_round_starts_from_the_next_candidate():
    order = []
    samples = in_turns("abc", 4, lambda name, turn: order.append(name) or turn)
    assert "".join(order) == "abcbcacababc" and samples == {name: [0, 1, 2, 3] for name in "abc"}
