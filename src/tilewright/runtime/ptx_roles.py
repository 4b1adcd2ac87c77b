"""Send each warp of a warp-specialised kernel straight to its role, by rewriting the kernel's PTX.

Triton keeps the worker warps in a loop, from which the first four hand out roles through shared memory, and to which
they return. That takes four CTA-wide barriers and several exchanges of registers: over a microsecond, which is much of
a short call. A kernel that specialises once, and then ends, needs none of it. It says so with placeholders:

    tilewright.roles r1, r2...;   just before `warp_specialize`, with the registers of each worker partition
    tilewright.role i;            first in partition i, where 0 is that of the first warps
    tilewright.ready;             once in each partition, before it touches shared memory: the only CTA-wide barrier
    tilewright.leave;             last in each partition

Without `tilewright.roles`, or if the PTX is not as expected, the others are dropped and Triton's own protocol stays.
"""

from __future__ import annotations

import re

_PLACEHOLDER = re.compile(r"tilewright\.(roles|role|ready|leave)\b *([^;]*);")
_HAND_OUT = re.compile(r"tilewright\.roles (?P<registers>[^;]*);(?P<code>.*?)tilewright\.role 0;", re.S)
_SHARED_STORE = re.compile(r"\bst\.shared[^;]*;")
_FOUR_ROLES = re.compile(r"st\.shared\.b32\s+\[global_smem\+(\d+)\], (\d+);")
_TWO_WORDS = re.compile(r"st\.shared\.v2\.b32\s+\[global_smem\+(\d+)\], \{(\d+), (\d+)\};")
_ROLE_LOAD = re.compile(r"ld\.shared\.[bu]8\s+(?P<role>%rs?\d+), \[%r\d+\+(?P<table>\d+)\];")
_JUMP = re.compile(r"brx\.idx\s+(?P<role>%r\d+), (?P<table>\S+);")
_PROTOCOL = re.compile(r"\bbarrier\.sync\s+1;|\bsetmaxnreg\.[^;]*;")
_AT_LAUNCH = re.compile(r"\.maxnreg (\d+)")
_WARPGROUP, _MOST_REGISTERS, _ROLE_BITS = 4, 256, 4


def with_direct_roles(ptx: str) -> str:
    """The PTX with these placeholders rewritten."""
    hand_out, loads = _HAND_OUT.search(ptx), [*_ROLE_LOAD.finditer(ptx)]
    roles = _roles_of_warps(hand_out["code"], {int(each["table"]) for each in loads}) if hand_out else None
    if not (hand_out and roles and (found := _AT_LAUNCH.search(ptx))):
        return _PLACEHOLDER.sub("", ptx)
    table, first_warps, by_warp = roles
    wanted, at_launch = [int(count) for count in hand_out["registers"].split(",")], int(found[1])
    registers = _registers_of_roles(first_warps, by_warp, wanted, at_launch)

    def take_registers(role: int) -> str:
        count = registers[role]
        return f"setmaxnreg.{'inc' if count > at_launch else 'dec'}.sync.aligned.u32 {count};" * (count != at_launch)

    def expand(placeholder: re.Match[str]) -> str:
        if placeholder[1] == "role":
            return take_registers(int(placeholder[2]))
        return {"roles": "", "ready": "barrier.sync 1;", "leave": "exit;"}[placeholder[1]]

    def look_up(load: re.Match[str]) -> str:
        idle = {role: take_registers(role) for role in by_warp if role > len(wanted)}
        return _look_up(load["role"], first_warps, by_warp, idle) if int(load["table"]) == table else load[0]

    ptx = ptx.replace(hand_out["code"], _SHARED_STORE.sub("", hand_out["code"]))
    ptx = _ROLE_LOAD.sub(look_up, _PLACEHOLDER.sub(expand, _PROTOCOL.sub("", ptx)))
    return _JUMP.sub(lambda jump: _branches(jump, ptx), ptx)


def _roles_of_warps(code: str, tables: set[int]) -> tuple[int, int, list[int]] | None:
    """Where the workers' roles are handed out, the warps before them, and each one's partition.

    None if anything else is handed out too.
    """
    words = {int(at): int(word) for at, word in _FOUR_ROLES.findall(code)}
    for at, low, high in _TWO_WORDS.findall(code):
        words |= {int(at): int(low), int(at) + 4: int(high)}
    if not words or _SHARED_STORE.search(_FOUR_ROLES.sub("", _TWO_WORDS.sub("", code))):
        return None
    # The table is indexed by warp, and has no entries for those of partition 0.
    first_warps = next((count for count in (4, 8) if min(words) - count in tables), None)
    if first_warps is None or sorted(words) != [*range(min(words), max(words) + 1, 4)]:
        return None
    by_warp = [1 + byte for at in sorted(words) for byte in words[at].to_bytes(4, "little")]
    return min(words) - first_warps, first_warps, by_warp


def _registers_of_roles(first_warps: int, by_warp: list[int], wanted: list[int], at_launch: int) -> dict[int, int]:
    """A warpgroup's warps must all hold the same number of registers. Partition 0 gets what the others leave."""
    groups = [by_warp[first : first + _WARPGROUP] for first in range(0, len(by_warp), _WARPGROUP)]
    counts = [max(wanted[role - 1] for role in group if role <= len(wanted)) for group in groups]
    spared = (at_launch * len(groups) - sum(counts)) // (first_warps // _WARPGROUP) // 8 * 8
    left = min(at_launch + spared, _MOST_REGISTERS)
    return {0: left} | {role: count for group, count in zip(groups, counts, strict=True) for role in group}


def _look_up(target: str, first_warps: int, by_warp: list[int], idle: dict[int, str]) -> str:
    """PTX that finds a worker's role in a constant. The shuffle tells ptxas that a warp's threads agree on it.

    The `idle` warps, which only fill a warpgroup, give up their registers and end, but not before the cluster has met.
    """
    table = sum(role - 1 << _ROLE_BITS * warp for warp, role in enumerate(by_warp))
    found = (
        "{ .reg .b32 warp, role; .reg .b64 roles; .reg .pred test; mov.u32 warp, %tid.x; shr.u32 warp, warp, 5;"
        f" shfl.sync.idx.b32 warp, warp, 0, 31, -1; mad.lo.s32 warp, warp, {_ROLE_BITS}, {-_ROLE_BITS * first_warps};"
        f" mov.b64 roles, {table}; shr.u64 roles, roles, warp; cvt.u32.u64 role, roles;"
        f" and.b32 role, role, {2**_ROLE_BITS - 1}; cvt.u{16 if target.startswith('%rs') else 32}.u32 {target}, role;"
    )
    for role, gives_up in idle.items():
        found += (
            f" setp.ne.u32 test, role, {role - 1}; @test bra.uni not_{role}; {gives_up} barrier.sync 1;"
            " mov.u32 warp, %cluster_nctarank; setp.gt.u32 test, warp, 1; @test barrier.cluster.wait.aligned;"
            f" exit;\n\tnot_{role}:\n\t"
        )
    return found + "}"


def _branches(jump: re.Match[str], ptx: str) -> str:
    """A jump table as comparisons. The table would lie in constant memory, which is cold."""
    listed = re.search(rf"{re.escape(jump['table'])}:\s*\.branchtargets([^;]*);", ptx)
    if not listed:
        return jump[0]
    *targets, last = re.findall(r"\$\w+", listed[1])
    tests = (
        f"setp.eq.u32 taken, {jump['role']}, {case}; @taken bra.uni {label};" for case, label in enumerate(targets)
    )
    return f"{{ .reg .pred taken; {' '.join(tests)} bra.uni {last}; }}"
