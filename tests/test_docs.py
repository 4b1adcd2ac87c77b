"""The manual's examples run."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
]


def test_the_examples_are_found():
    assert len(EXAMPLES) >= 3


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code):
    exec(code, {})


def test_torchrun_passes_every_documented_command_on():
    run = pytest.importorskip("torch.distributed.run")
    lines = [
        line
        for page in PAGES
        for line in re.findall(r"^torchrun (.* tilewright .*)", page.read_text(encoding="utf-8"), re.M)
    ]
    assert any("--m " in line for line in lines)
    for words in map(shlex.split, lines):
        assert run.parse_args(words).training_script_args == words[words.index("tilewright") + 1 :]
