"""Rewrite a kernel's PTX placeholders into the instructions that Gluon lacks, between Triton's compiler and ptxas.

Inline assembly cannot name a shared buffer or a descriptor. So a kernel has Triton write the nearest instruction that
it knows, between `tilewright.<edit> operands;` and `tilewright.end;`, and that edit turns it into the one wanted. The
placeholders are not PTX, so ptxas refuses a kernel that has missed its edits; and no edit guesses at unknown code.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable

_PLACEHOLDER = re.compile(
    r"tilewright\.(?!end;)(\w+) *([^;]*);((?:(?!tilewright\.\w+[^\n;]*;).)*?)tilewright\.end;", re.S
)
_ANY_PLACEHOLDER = re.compile(r"^\s*tilewright\.", re.M)
_COMMENT = re.compile(r"//.*")
_BLOCK_LABEL = "$L__BB"
_FIRST_BLOCK = "// %bb.0:"
_PREDICATE = r"(?P<predicate>(?:@!?%\w+\s+)?)"
_TMA_LOAD = re.compile(
    _PREDICATE + r"(?P<opcode>cp\.async\.bulk\.tensor\.(?P<rank>\dd)\.shared::)\w+(?P<options>\.global\.mbarrier\S+)\s+"
    r"(?P<target>\[[^\]]*\]),\s*(?P<box>\[[^\]]*\]),\s*(?P<barrier>\[[^\]]*\]);"
)
_ARRIVAL = re.compile(_PREDICATE + r"mbarrier\.arrive\.shared::cta\.b64\s+_,\s*\[(?P<barrier>[^\]]*)\];")
_INITIALISATION = re.compile(r"@(?P<elected>%\w+)\s+(?P<start>mbarrier\.init\.\S+\s+\[[^\]]*\]),\s*\d+;")
_EXPECTATION = re.compile(r"(?P<start>mbarrier\.arrive\.expect_tx\S+\s+_,\s*\[[^\]]*\]),\s*\d+;")
_THREAD_BARRIER = re.compile(r"\bbar(?:rier)?\.sync\s[^;]*;")
_WGMMA = re.compile(r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<width>\d+)(?P<kind>k\S+)\s+\{(?P<sums>[^}]*)\}([^;]*;)")
_WGMMA_WAIT = re.compile(r"wgmma\.wait_group\.sync\.aligned \d+;")
_WGMMA_FENCE = "wgmma.fence.sync.aligned;"
_WGMMA_COMMIT = "wgmma.commit_group.sync.aligned;"
_DESCRIPTOR = re.compile(r"\.param \.align \d+ \.b8 (\w+)\[128\]")
_REGISTER = re.compile(r"%\w+")


def edited(ptx: str) -> str:
    """The PTX with its placeholders rewritten. That of a kernel with none is returned as it is."""
    if not _ANY_PLACEHOLDER.search(ptx):
        return ptx
    return _with_entry(_PLACEHOLDER.sub(_edit, ptx))


def _edit(placeholder: re.Match[str]) -> str:
    name, operands, code = placeholder[1], placeholder[2].replace(",", " ").split(), _COMMENT.sub("", placeholder[3])
    if _BLOCK_LABEL in code:
        raise _unknown(f"a branch inside tilewright.{name}")
    return _EDITS[name](code, *operands)


def _unknown(what: str) -> RuntimeError:
    return RuntimeError(f"this release of Triton writes PTX with {what}; upgrade tilewright, or use backend='triton'")


def _replaced(instruction: re.Pattern[str], template: str, code: str) -> str:
    code, count = instruction.subn(template, code)
    if not count:
        raise _unknown(f"nothing like {instruction.pattern}")
    return code


def _multicast(code: str, ranks: str) -> str:
    """Make a TMA load land at the same place in each CTA of this mask, and signal the same barrier there."""
    load = r"\g<predicate>\g<opcode>cluster\g<options>.multicast::cluster \g<target>, \g<box>, \g<barrier>, "
    return _replaced(_TMA_LOAD, f"{load}{ranks};", code)


def _prefetch(code: str) -> str:
    """Turn a TMA load into a prefetch to L2."""
    return _replaced(_TMA_LOAD, r"\g<predicate>cp.async.bulk.prefetch.tensor.\g<rank>.L2.global \g<box>;", code)


def _arrive_at(code: str, rank: str, ranks: str) -> str:
    """Make each thread whose `rank` is below `ranks` arrive at this barrier of that CTA."""
    remote = (
        f"{{ .reg .pred arrives; .reg .b32 remote; setp.lt.s32 arrives, {rank}, {ranks}; mov.b32 remote, \\g<barrier>;"
        f" mapa.shared::cluster.u32 remote, remote, {rank};"
        " @arrives mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
    )
    return _replaced(_ARRIVAL, remote, code)


def _initialise(code: str, arrivals: str) -> str:
    """Give mbarriers a count that is known only at run time. One thread writes all, so thread barriers are dropped.

    It writes them behind one branch. With a predicate on each, ptxas encodes the count again for every one.
    """
    rest, found = _THREAD_BARRIER.sub("", _replaced(_INITIALISATION, "", code)), [*_INITIALISATION.finditer(code)]
    writes = "".join(f"\n\t{each['start']}, {arrivals};" for each in found)
    return f"{rest}{{\n\t@!{found[0]['elected']} bra initialised;{writes}\n\tinitialised:\n\t}}"


def _expect(code: str, count: str) -> str:
    """Make an mbarrier expect a number of bytes that is known only at run time."""
    return _replaced(_EXPECTATION, rf"\g<start>, {count};", code)


def _without_barriers(code: str) -> str:
    """Drop the thread barriers that Triton puts between copies to disjoint parts of one buffer."""
    return _THREAD_BARRIER.sub("", code)


def _by_warps(code: str, wanted: str) -> str:
    """Let warps run apart: drop the thread barriers, and make one thread of each warp arrive, if `wanted`."""
    arrival = (
        "{ .reg .pred arrives; .reg .b32 lane; mov.u32 lane, %laneid; setp.eq.u32 arrives, lane, 0;"
        f" setp.ne.and.u32 arrives, {wanted}, 0, arrives;"
        " @arrives mbarrier.arrive.shared::cta.b64 _, [\\g<barrier>]; }"
    )
    return _replaced(_ARRIVAL, arrival, _without_barriers(code))


def _merge(code: str) -> str:
    """Join the WGMMAs of panels that are adjacent in shared memory into wider ones, which read A only once."""
    *panels, uncommitted = [[*_WGMMA.finditer(group)] for group in code.split(_WGMMA_COMMIT)]
    # An accumulator has one list of registers for every 64 rows, and each panel should use its lists in the same turns.
    lists = [[*dict.fromkeys(step["sums"] for step in panel)] for panel in panels]
    turns = {tuple(own.index(step["sums"]) for step in panel) for panel, own in zip(panels, lists, strict=True)}
    rest, registers = _WGMMA.sub("", code), _REGISTER.findall(",".join(itertools.chain(*lists)))
    is_regular = len(turns) == 1 and not uncommitted and len(set(registers)) == len(registers)
    if not is_regular or set(registers) & set(_REGISTER.findall(rest)):
        return code  # accumulators move among the WGMMAs, which are right as they are, if slower
    merged = [
        f"wgmma.mma_async.sync.aligned.m64n{sum(int(step['width']) for step in steps)}{steps[0]['kind']}"
        f" {{{','.join(step['sums'] for step in steps)}}}{steps[0][4]}"
        for steps in zip(*panels, strict=True)
    ]
    before, _, after = rest.replace(_WGMMA_FENCE, "").rpartition(_WGMMA_COMMIT)
    issue = [_WGMMA_FENCE, *merged, _WGMMA_COMMIT, "wgmma.wait_group.sync.aligned 1;"]
    return "\n\t".join([before.replace(_WGMMA_COMMIT, ""), *issue, _WGMMA_WAIT.sub("", after)])


def _with_entry(ptx: str) -> str:
    """Add work for the warps past the first four, before they take their roles.

    They fetch the descriptors, and arrive at the cluster's barrier, which counts even the warps that get no role.
    """
    fetches = "".join(
        f" mov.b64 map, {name}; cvta.param.u64 map, map; @fetches prefetch.tensormap [map];"
        for name in _DESCRIPTOR.findall(ptx)
    )
    entry = (
        "{ .reg .pred fetches, arrives; .reg .b32 number; .reg .b64 map; mov.u32 number, %tid.x;"
        " setp.eq.u32 fetches, number, 128; setp.ge.u32 arrives, number, 128; mov.u32 number, %cluster_nctarank;"
        f" setp.gt.and.u32 arrives, number, 1, arrives; @arrives barrier.cluster.arrive.relaxed.aligned;{fetches} }}"
    )
    return _replaced(re.compile(re.escape(_FIRST_BLOCK)), f"{_FIRST_BLOCK}\n\t{entry}", ptx)


_EDITS: dict[str, Callable[..., str]] = {
    "multicast": _multicast,
    "prefetch": _prefetch,
    "arrive_at": _arrive_at,
    "initialise": _initialise,
    "merge": _merge,
    "by_warps": _by_warps,
    "expect": _expect,
    "disjoint": _without_barriers,
}
