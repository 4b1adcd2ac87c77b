"""The soak on a CPU: its calls are right, and each of its detectors can fail."""

import itertools
import mmap
import pickle
import re
import threading
import time
import weakref
from unittest import mock

import pytest
import torch

import tilewright as tw
from tilewright.commands.cli import main
from tilewright.commands.soak import memory, runner, watchdog
from tilewright.commands.soak.arena import Arena, Layout, Slot
from tilewright.commands.soak.draws import Draw, Site
from tilewright.commands.soak.operands import DENSE_FORMS, FP8, GROUPED_FORMS, INT8, Operands, Sizes
from tilewright.commands.soak.products import Product, ProductKind
from tilewright.commands.soak.runner import Soak
from tilewright.commands.soak.script import CALLS_PER_SETUP, Script, _call_each
from tilewright.ops import requests
from tilewright.planning.devices import CATALOG, CPU
from tilewright.spec.schedule_table import schedule_names

PLACE = torch.device("cpu")
ON_TORCH = Site(PLACE, CPU, ("torch",))
MATMUL = tw.matmul


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """A full collection walks all that the suite has imported, and on a busy machine torch waits for its threads."""
    monkeypatch.setattr(memory, "gc", mock.Mock())
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def script_of(*families):
    script = Script(0, ON_TORCH)
    script.kinds = [kind for kind in script.kinds if kind.family in families]
    return script


def dense_script():
    """Of one kind, which takes an `out` of floats and does not read it."""
    script = script_of("matmul")
    plain = (kind for kind in script.kinds if not (kind.operands.allocates or kind.operands.in_place))
    script.kinds = [next(kind for kind in plain if not kind.operands.precision.is_eight_bit)]
    return script


def soak(script, calls):
    reports = []
    return Soak(script, reports.append).run(range(calls)), reports


@pytest.fixture
def selftest(capsys, monkeypatch):
    """Run the command on the torch backend; gives its status, and all that it printed."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("tilewright.commands.cli.selftest.has_triton", lambda: False)

    def run(options):
        with pytest.raises(SystemExit) as ending:
            main(["selftest", *options.split()])
        return ending.value.code, "".join(capsys.readouterr())

    return run


def test_every_kind_passes_and_is_summed_up(selftest):
    status, printed = selftest("--soak --calls 578")
    assert status == 0, printed
    assert "578 of 578 calls made, with 0 failures" in printed
    assert all(
        word in printed
        for word in (*DENSE_FORMS, *GROUPED_FORMS, "moe with backward", "quantize", "quantised weight", "Memory: host")
    )


@pytest.mark.parametrize("precision", [*FP8, *INT8], ids=str)
def test_a_weight_whose_scales_are_square_is_no_failure(precision):
    layouts = [Layout()] * 3
    operands = Operands("linear", precision, *layouts, torch.bfloat16, (1, 1, 1), activation="relu")
    setup = Product(operands, Sizes(5, 208, 256, 1, 1), {"backend": "torch"}, Draw(0), PLACE)
    setup.fill(Draw(0), torch.Generator())
    setup.arena.remember()
    setup.check(setup.run())


def test_a_spare_row_that_was_written_is_found(monkeypatch):
    script, grouped_matmul = script_of("grouped masked", "grouped rows", "grouped columns"), tw.grouped_matmul
    script.kinds = [kind for kind in script.kinds if not kind.operands.zero_spare]
    calls = len(script.kinds) * CALLS_PER_SETUP
    assert script.kinds and soak(script, calls)[1] == []
    monkeypatch.setattr(tw, "grouped_matmul", lambda a, b, zero_spare, **options: grouped_matmul(a, b, **options))
    reports = soak(script, calls)[1]
    assert reports and all("is in no group, and was written" in report for report in reports)


@pytest.mark.parametrize("kernel_target", ["interpreter", "simulator"], indirect=True)
def test_a_few_calls_pass_on_the_kernels(kernel_target):
    script = Script(0, Site(PLACE, requests.device_of(PLACE), (kernel_target.backend,)))
    script.kinds = [kind for kind in script.kinds if isinstance(kind, ProductKind) and kind.kernel]
    tally, reports = soak(script, 3 * CALLS_PER_SETUP)
    assert (tally.calls, reports) == (12, [])


@pytest.mark.parametrize("kernel_target", ["interpreter", "simulator"], indirect=True)
def test_each_quantised_weight_passes_on_the_kernels(kernel_target):
    script = Script(0, Site(PLACE, requests.device_of(PLACE), (kernel_target.backend,)))
    script.kinds = [kind for kind in script.kinds if kind.family == "quantised weight"]
    tally, reports = soak(script, 6 * CALLS_PER_SETUP)
    assert (len(script.kinds), tally.calls, reports) == (6, 24, [])


@pytest.mark.parametrize("kernel_target", ["simulator"], indirect=True)
def test_4_bit_experts_pass_on_the_kernels(kernel_target):
    script = Script(0, Site(PLACE, requests.device_of(PLACE), (kernel_target.backend,)))
    script.kinds = [kind for kind in script.kinds if kind.family == "moe" and kind.format]
    tally, reports = soak(script, 4 * CALLS_PER_SETUP)
    assert (len(script.kinds), tally.calls, reports) == (4, 16, [])


@pytest.mark.parametrize("kernel_target", ["simulator"], indirect=True)
@pytest.mark.parametrize("family", ["moe with backward", "mlp with backward"])
def test_a_layer_in_fp8_passes_on_the_kernels(kernel_target, family):
    script = Script(0, Site(PLACE, requests.device_of(PLACE), (kernel_target.backend,)))
    script.kinds = [kind for kind in script.kinds if kind.family == family and kind.precision]
    tally, reports = soak(script, 1)
    assert (tally.calls, reports) == (1, [])


def test_a_script_for_an_h100_covers_the_features_and_reaches_a_worker_whole():
    script = Script(0, Site(PLACE, CATALOG["h100"], ("hopper", "triton")))
    products = [kind for kind in script.kinds if isinstance(kind, ProductKind)]
    assert {kind.backend for kind in products} == {"hopper", "triton"}
    assert {kind.operands.precision for kind in products} >= {*FP8, *INT8}
    schedules = {name for kind in products for name in kind.schedules}
    assert schedules == {*schedule_names(), "grid"}

    copy = pickle.loads(pickle.dumps(script))
    setups = {str(script.scene(number).setup) for number in range(300)}
    assert setups == {str(copy.scene(number).setup) for number in itertools.chain(*copy.distinct_scenes(range(300)))}


def test_a_rehearsal_makes_each_call_once_and_outlasts_errors(monkeypatch):
    monkeypatch.setattr(tw, "matmul", mock.Mock(side_effect=ValueError))
    _call_each(dense_script(), [0, 1, 2])
    assert tw.matmul.call_count == 3


def beside(tensor, distance):
    return tensor.as_strided((), (), tensor.storage_offset() + distance)


def spoil_an_element(a, b, **options):
    MATMUL(a, b, **options)[1, 1] += 1


def skip_an_element(a, b, out, **options):
    kept = out[1, 1].clone()
    MATMUL(a, b, out=out, **options)[1, 1] = kept


def write_before_out(a, b, **options):
    beside(MATMUL(a, b, **options), -1).zero_()


def change_an_input(a, b, **options):
    MATMUL(a, b, **options)
    b[1, 0] += 1


def raise_an_error(a, b, **options):
    raise ValueError("planted")


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (spoil_an_element, r"wrong element: in out, element \[1, 1\]"),
        (skip_an_element, r"unwritten element: in out, element \[1, 1\]"),
        (write_before_out, "stray write"),
        (change_an_input, r"changed input: element \[1, 0\] of b"),
        (raise_an_error, "ValueError: planted"),
    ],
)
def test_a_fault_in_one_call_is_pinned_on_it(monkeypatch, fault, verdict):
    count = itertools.count()

    def matmul(a, b, **options):
        (fault if next(count) == 2 else MATMUL)(a, b, **options)
        return options["out"]

    monkeypatch.setattr(tw, "matmul", matmul)
    tally, (report,) = soak(dense_script(), CALLS_PER_SETUP)
    assert (tally.calls, tally.failures) == (CALLS_PER_SETUP, 1)
    assert re.search(verdict, report)
    assert "--seed 0 --only 2" in report


@pytest.mark.parametrize("order", ["row", "column"])
@pytest.mark.parametrize("spacing", ["padded", "shifted", "stepped"])
def test_every_byte_round_and_within_a_strided_output_is_guarded(order, spacing):
    arena = Arena({"out": Slot((2, 3, 5), torch.float16, Layout(order, spacing), is_output=True)}, PLACE)
    out = arena.tensors["out"]
    inside = {sum(map(int.__mul__, index, out.stride())) for index in itertools.product(*map(range, out.shape))}
    assert len(inside) == out.numel()
    for distance in (-2000, *range(-1, max(inside) + 2), max(inside) + 2000):
        arena.remember()
        beside(out, distance).zero_()
        if distance in inside:
            arena.assert_only_outputs_changed()
        else:
            with pytest.raises(AssertionError, match="stray write: 2 bytes"):
                arena.assert_only_outputs_changed()


@pytest.mark.parametrize(
    ("family", "module", "name"),
    [
        ("grouped rows", tw, "grouped_matmul"),
        ("moe", tw, "moe"),
        ("mlp", tw, "mlp"),
        ("mlp with backward", torch.autograd, "grad"),
        ("quantize", tw, "quantize"),
        ("linear with backward", torch.autograd, "grad"),
        ("moe with backward", torch.autograd, "grad"),
    ],
)
def test_each_operation_is_judged(monkeypatch, family, module, name):
    right = getattr(module, name)

    def wrong(*arguments, **options):
        results = right(*arguments, **options)
        (results if isinstance(results, torch.Tensor) else results[-1]).add_(9)
        return results

    monkeypatch.setattr(module, name, wrong)
    _, (report,) = soak(script_of(family), 1)
    assert "wrong element" in report


def test_the_first_few_failures_are_printed_and_each_can_be_rerun_alone(selftest, monkeypatch):
    monkeypatch.setattr(tw, "matmul", lambda a, b, **options: MATMUL(a, b, **options).add_(9))
    status, printed = selftest("--soak --calls 192 --seed 5")
    failures = re.findall(r"FAILED .*\n  rerun it: tilewright selftest .*\n.*\n", printed)
    assert (status, len(failures)) == (1, runner.MOST_REPORTED)
    assert "192 of 192 calls made" in printed
    status, printed = selftest(re.search("--soak.*", failures[-1])[0])
    assert status == 1
    assert failures[-1] in printed


@pytest.mark.parametrize(("owner", "name", "patience"), [(tw, "matmul", "HOST"), (runner.Streams, "drain", "DEVICE")])
def test_a_hang_names_the_call_and_ends_the_process(monkeypatch, capsys, owner, name, patience):
    ended = threading.Event()
    end = mock.Mock(side_effect=lambda status: ended.set())
    monkeypatch.setattr(watchdog, "os", mock.Mock(_exit=end))
    monkeypatch.setattr(watchdog, f"{patience}_PATIENCE_S", 0.01)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: ended.wait(30))
    soak(dense_script(), 1)
    end.assert_called_with(1)
    assert re.search(r"hang.*call 0 .*--seed 0 --only 0", capsys.readouterr().err, re.DOTALL)


def test_a_device_fault_ends_the_run_with_the_calls_in_flight(monkeypatch):
    monkeypatch.setattr(runner.Streams, "drain", mock.Mock(side_effect=RuntimeError("illegal memory access")))
    tally, (report,) = soak(dense_script(), 1000)
    assert (tally.calls, tally.failures) == (runner.SCENES_AT_ONCE, 1)
    assert report.count("--only") == runner.SCENES_AT_ONCE


def test_a_leak_is_found(monkeypatch):
    leaked = []

    def matmul(a, b, **options):
        leaked.append(mmap.mmap(-1, 2**21))  # the heap might have had room to spare
        leaked[-1].write(bytes(2**21))
        return MATMUL(a, b, **options)

    monkeypatch.setattr(tw, "matmul", matmul)
    monkeypatch.setattr(memory, "HOST", memory.HOST._replace(slack=2**22))
    monkeypatch.setattr(runner, "SCENES_AT_ONCE", 2)
    _, (report,) = soak(dense_script(), 24)
    assert "growth in host memory" in report


@pytest.mark.parametrize(
    ("gauge", "mebibytes", "kernels", "is_leak"),
    [
        (memory.TENSORS, (0, 0.001, 0.002), (0, 5, 9), True),
        (memory.TENSORS, (0, 32, 32), (0, 0, 0), False),
        (memory.DEVICE, (0, 50, 100), (0, 0, 0), True),
        (memory.DEVICE, (0, 50, 100), (0, 20, 40), False),
    ],
)
def test_a_step_or_new_kernels_are_no_leak(gauge, mebibytes, kernels, is_leak):
    readings = [memory.Reading({gauge: used * 2**20}, count) for used, count in zip(mebibytes, kernels, strict=True)]
    assert bool(memory.leaks(readings)) == is_leak


def test_time_may_end_the_run(selftest):
    status, printed = selftest("--soak --seconds 0.001")
    assert status == 0
    assert "48 of 20,000 calls made" in printed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--seed 3", "--seed 3 is an option of the soak; add --soak"),
        ("--soak --calls 0", "--calls 0"),
        ("--soak --only -1", "--only -1"),
        ("--soak --only 1 --calls 9", "drop either"),
        ("--soak --seconds nan", "--seconds nan"),
    ],
)
def test_bad_options_are_refused(selftest, options, words):
    status, printed = selftest(options)
    assert status == 2
    assert words in printed


def test_the_watchdog_keeps_nothing_of_a_call_that_has_ended(monkeypatch):
    monkeypatch.setattr(watchdog, "_POLL_S", 0.001)
    tensor = torch.zeros(1)
    held = weakref.ref(tensor)
    with watchdog.Watchdog() as dog:
        with dog.watching(tensor.__repr__):
            time.sleep(0.05)
        del tensor
        time.sleep(0.05)
        assert held() is None
