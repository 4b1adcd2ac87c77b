"""Peers: other libraries that join a race. Each is reached through a file of glue, which is no part of tilewright.

A file of glue imports its library, and defines `NAME`, `VERSION` and `contenders`, as `Glue` describes them.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.commands.bench.candidates import Candidate
from tilewright.runtime.workers import one_line


class PeerCall(NamedTuple):
    """A peer's call on one set of operands, which have already been put in the layouts that it wants."""

    run: Callable[[], object]
    """All that is timed. It must not wait for the GPU."""
    result: Callable[[], Any]
    """What the last run computed, in the form of the case's own result. It may run again to find out."""


Prepare = Callable[[Any], PeerCall]
"""Makes the call for one result of a case's `operands`. It is not timed."""


class Glue(NamedTuple):
    """What a file of glue defines."""

    path: Path
    name: str
    version: str
    contenders: Callable[[Any], Mapping[str, Prepare]]
    """The library's ways to run a case, by names such as `NAME` and `NAME+PDL`. Empty if it cannot run the case."""

    def peers(self, case: Any) -> list[Peer]:
        return [Peer(name, "peer", case, prepare, self.path) for name, prepare in self.contenders(case).items()]


@functools.cache
def load_glue(path: Path) -> Glue:
    """Run a file of glue. It raises whatever that does, such as ImportError if its library is not installed."""
    spec = importlib.util.spec_from_file_location(f"tilewright_peer_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return Glue(path, module.NAME, str(module.VERSION), module.contenders)


def importable(paths: Iterable[Path], note: Callable[[str], None]) -> list[Glue]:
    """The glue of the peers that can be imported here. Each of the others gets a note."""
    found = []
    for path in paths:
        try:
            found.append(load_glue(path.resolve()))
        except Exception as error:  # an installed library may still fail to link, or to find its compiler
            note(f"peer {str(path)!r} is left out, as importing it raised {one_line(error)}")
    return found


@dataclass
class Peer(Candidate):
    """A candidate of another library's. Like torch, it is held only to computing the same thing."""

    prepare: Prepare
    glue: Path
    _calls: dict[int, PeerCall] = field(default_factory=dict, repr=False)

    def adopt(self, operand_sets: Iterable[Any]) -> None:
        """Prepare its calls on these operands now, so that no graph captures the preparing."""
        self._calls = {id(operands): self.prepare(operands) for operands in operand_sets}

    def __call__(self, operands: Any) -> object:
        return self._calls[id(operands)].run()

    def check(self, operands: Any) -> None:
        def result_on(tensors: Any) -> Any:
            call = self.prepare(tensors)
            call.run()
            return call.result()

        self.case.verify_other(result_on, operands)
