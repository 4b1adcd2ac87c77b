"""The examples in the manual and in docstrings run."""

import doctest
import importlib
import re
import shlex
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from manual import PAGES, ROOT, fragments, programs
from rank_helpers import cache_of_its_own
from targets import BF16
from torch.distributed.device_mesh import init_device_mesh

import tilewright as tw
from tilewright.planning.devices import CATALOG
from tilewright.spec.activation_table import ACTIVATION_NAMES
from tilewright.spec.schedule_table import schedule_names

EXAMPLES = [pytest.param(code, id=f"{page}-{number}") for page in PAGES for number, code in enumerate(programs(page))]
MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
    for path in sorted(ROOT.glob("src/**/*.py"))
    if b">>> " in path.read_bytes()
]


def test_the_examples_are_found():
    assert len(EXAMPLES) >= 3 and len(MODULES_WITH_EXAMPLES) >= 3 and len(fragments("distributed.md")) >= 3


@pytest.mark.parametrize("code", EXAMPLES)
@pytest.mark.newest
def test_example(code):
    exec(code, {})


@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_the_examples_in_docstrings(module):
    module = importlib.import_module(module)
    # doctest skips a class that gives its public module as its own.
    public = {name: each for name, each in vars(module).items() if getattr(each, "__module__", "") == "tilewright"}
    with mock.patch.object(module, "__test__", public, create=True):
        failed, attempted = doctest.testmod(module, verbose=False, extraglobs={"torch": torch})
    assert attempted and not failed


def given_to_fragments(folder):
    """The names that each page's fragments take for granted."""
    group, x, gate_up = dist.group.WORLD, torch.randn(2, 4, 16, dtype=BF16), torch.randn(32, 16, dtype=BF16)
    square = gate_up[:16]
    mlp = SimpleNamespace(up=torch.nn.Linear(16, 8, dtype=BF16), down=torch.nn.Linear(8, 16, dtype=BF16))
    for_torch = {"group": group, "shard": x[0], "w_gate": square, "w_up": square, "w_down": square, "silu": F.silu}
    for_flux = {"torch": torch, "tp_group": group, "max_m": 8, "n": 16, "weight": square}
    model = tw.nn.RowParallelLinear(8, 8)
    for_saving = {"model": model, "optimiser": torch.optim.AdamW(model.parameters()), "folder": folder}
    experts = {"gate_up": gate_up.expand(2, -1, -1), "down": square.expand(2, -1, -1)}
    return {
        "distributed.md": {"x": x, "gate_up": gate_up, "down": square, "bias": square[0]},
        "dtensors.md": {"tw": tw, "torch": torch, "mesh": init_device_mesh("cpu", (2,))},
        "expert-parallelism.md": {"tw": tw, "x": x, "router": gate_up[:4], **experts},
        "guide.md": {"tw": tw, "F": F, "mlp": mlp, "x": x},
        "modules.md": {"tw": tw, "F": F, "mlp": mlp, "x": x, **for_saving},
        "coming-from.md": for_torch | for_flux,
    }


def run_fragments(cache):
    torch.manual_seed(0)
    given = given_to_fragments(cache.with_name("checkpoint"))
    with cache_of_its_own(cache):
        for page in PAGES:
            for code in fragments(page):
                if "from_pretrained" not in code and "megatron" not in code:  # the adapters' own tests run those
                    exec(code, given[page])


@pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")
@pytest.mark.newest
def test_the_fragments_on_two_ranks(worlds, tmp_path):
    worlds[2].run(run_fragments, tmp_path / "cache")


@pytest.mark.parametrize(
    ("names", "docstring"),
    [(ACTIVATION_NAMES, tw.matmul.__doc__), (schedule_names(), tw.matmul.__doc__), (CATALOG, None)],
    ids=["activations", "schedules", "cards"],
)
def test_the_manual_names_every_choice(names, docstring):
    for place, text in (("docs/api.md", PAGES["api.md"]), ("the docstring of tw.matmul", docstring)):
        missing = [name for name in names if text and f"`{name}`" not in text]
        assert not missing, f"add {missing} to {place}"


def test_torchrun_passes_every_documented_command_on():
    run = pytest.importorskip("torch.distributed.run")
    lines = [line for text in PAGES.values() for line in re.findall(r"^torchrun (.* tilewright .*)", text, re.M)]
    assert any("--m " in line for line in lines)
    for words in map(shlex.split, lines):
        assert run.parse_args(words).training_script_args == words[words.index("tilewright") + 1 :]
