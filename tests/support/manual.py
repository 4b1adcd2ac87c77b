"""The manual's pages, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def programs(page):
    """The blocks marked `python`, each of which runs by itself."""
    return re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)


def fragments(page):
    """The blocks that need a model or a process group: those marked `py`, and the new side of each `diff`."""
    return [
        code if kind == "py" else "".join(line[1:] or line for line in code.splitlines(True) if line[0] != "-")
        for kind, code in re.findall(r"```(py|diff)\n(.*?)```", PAGES[page], re.DOTALL)
    ]
