"""Fixtures that run one test on every backend that the machine has, and what lets many workers share it."""

import contextlib
import gc
import importlib.util
import os
import tempfile
from pathlib import Path

# Workers fill the cores already, and thread pools that spin for a core make small products many times slower.
# torch and NumPy read this as they are imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import filelock
import pytest
import torch
from targets import Target
from worlds import World

from tilewright.ops import grouped_programs, programs
from tilewright.runtime import cache
from tilewright.spec.plan import Request
from tilewright.storage import store

# Ranks that one process plays wait for each other, so their streams must not share a hardware queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
# The records of whoever runs the tests must not choose their plans.
_EMPTY_CACHE = tempfile.TemporaryDirectory()
os.environ[store.FOLDER_VARIABLE] = _EMPTY_CACHE.name
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when it decorates a kernel, so it must be set before any is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        import quick_interpreter

        quick_interpreter.remember_types()

MOST_CACHED_GPU_BYTES = 2**30
GPU_TEST_LIMIT_S = 900

TARGETS = {
    "torch": Target("torch", "cpu"),
    "interpreter": Target("triton", "cpu"),
    "simulator": Target("hopper", "cpu"),
    "hopper": Target("hopper", "cuda"),
    "triton": Target("triton", "cuda"),
}


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu"):  # some compile dozens of kernels
        item.add_marker(pytest.mark.timeout(GPU_TEST_LIMIT_S))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its own objects as leaks at exit


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Share the card among workers. A test's time limit starts inside this, once it has its turn."""
    if not (HAS_GPU and item.get_closest_marker("gpu")):
        return (yield)
    with _turn_of(item):
        result = yield
        if torch.cuda.memory_reserved() > MOST_CACHED_GPU_BYTES:
            gc.collect()
            with contextlib.suppress(RuntimeError):  # a test that broke the context has failed already
                torch.cuda.empty_cache()
    return result


def _turn_of(item):
    if not (item.get_closest_marker("much_memory") and hasattr(item.config, "workerinput")):
        return contextlib.nullcontext()
    # Each worker's folder lies in the run's.
    return filelock.FileLock(Path(item.config.option.basetemp).with_name("much-memory.lock"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


def _params(*names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * (TARGETS[name].device == "cuda")) for name in names]


@contextlib.contextmanager
def _prepared(name):
    if name != "torch":
        pytest.importorskip("triton")
    if name == "interpreter" and HAS_GPU:
        pytest.skip("Triton compiles its kernels when there is a GPU")
    if name == "hopper" and (torch.version.hip or torch.cuda.get_device_capability() != (9, 0)):
        pytest.skip("needs a Hopper GPU")
    with contextlib.ExitStack() as stack:
        if name == "simulator":
            import simulator

            stack.enter_context(simulator.simulated_hopper())
        yield TARGETS[name]


@pytest.fixture(params=_params(*TARGETS))
def target(request):
    """Every backend."""
    with _prepared(request.param) as prepared:
        yield prepared


@pytest.fixture(params=_params("interpreter", "simulator", "hopper", "triton"))
def kernel_target(request):
    """The backends that run our kernels, and so have schedules."""
    with _prepared(request.param) as prepared:
        yield prepared


@pytest.fixture(params=_params("hopper", "triton"))
def gpu_target(request):
    """Our kernels on a real GPU."""
    with _prepared(request.param) as prepared:
        yield prepared


@pytest.fixture
def layer_target(target):
    """Every backend. Beside the simulated products, the layer's own kernels run in Triton's interpreter."""
    if target == Target("hopper", "cpu") and HAS_GPU:
        pytest.skip("Triton compiles its kernels when there is a GPU")
    return target


@pytest.fixture
def steps_target(target, monkeypatch):
    """The layer's own steps, round products that torch runs, which need neither interpreting nor compiling."""
    if target.backend == "hopper":
        pytest.skip("the steps are the same kernels on both kernel backends")
    run_product = grouped_programs.run
    for question in ("gains_by_gathering", "gains_by_differentiating"):
        monkeypatch.setattr(grouped_programs, question, lambda *arguments: False)
    monkeypatch.setattr(
        grouped_programs, "run", lambda *arguments: run_product(*arguments[:3], Request(backend="torch"))
    )
    return target


@pytest.fixture
def passes_target(target, monkeypatch, poisoned_memory):
    """The passes of a backend. On a CPU torch runs the dense products round them, which then need no interpreting."""
    if target.device == "cpu":
        monkeypatch.setattr(programs, "program_for", lambda *arguments: None)
    return target


@pytest.fixture(scope="session")
def _worlds(tmp_path_factory):
    worlds = {ranks: World(ranks, tmp_path_factory.mktemp("world")) for ranks in (2, 3, 4)}
    yield worlds
    for world in worlds.values():
        world.close()


@pytest.fixture(scope="module")
def worlds(_worlds):
    """Gloo groups by their size. Each starts when it is first used, and serves all the tests of a worker."""
    yield _worlds
    if HAS_GPU:  # idle ranks would keep their memory on the card
        for world in _worlds.values():
            world.close()


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    cache.forget()  # what an earlier test prepared would pass by this one's patches
    store.plan_afresh()  # in autograd's thread too


@pytest.fixture
def poisoned_memory():
    """Make fresh memory hold NaN, so that an element that nothing wrote cannot pass for a zero."""
    if HAS_GPU:
        # The caching allocator keeps small and large blocks apart, and hands out the ones freed here.
        torch.cuda.empty_cache()
        blocks = [torch.full((size,), -1, dtype=torch.int8, device="cuda") for size in (*[2**19] * 16, 2**26)]
        del blocks
    torch.use_deterministic_algorithms(True, warn_only=True)  # this makes torch.empty fill with NaN
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def records_folder(tmp_path, monkeypatch):
    """For a test that keeps records. It does not exist yet."""
    monkeypatch.setenv(store.FOLDER_VARIABLE, str(tmp_path / "cache"))
    store.plan_afresh()
    yield store.folder()
    store.plan_afresh()


@pytest.fixture
def tf32():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before
