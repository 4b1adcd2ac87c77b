"""The rewriting that sends each warp straight to its role. The tests follow each warp through its PTX."""

import re

import pytest

from tilewright.runtime.ptx_roles import with_direct_roles


def kernel(states, wanted, at_launch, handed_out=""):
    """The outline of Triton's protocol, with each worker warp's state as Triton numbers them."""
    words = (int.from_bytes(bytes(states[at : at + 4]), "little") for at in range(0, len(states), 4))
    stores = "".join(f"st.shared.b32 [global_smem+{104 + 4 * at}], {word};\n" for at, word in enumerate(words))
    roles = "".join(
        f"$L{role}: setmaxnreg.dec.sync.aligned.u32 24; barrier.sync \t1;\n"
        f"tilewright.role {role}; tilewright.ready; tilewright.leave; barrier.sync \t1;\n"
        for role in range(1, len(wanted) + 1)
    )
    return (
        f".maxnreg {at_launch}\nsetmaxnreg.inc.sync.aligned.u32 256;\ntilewright.roles {', '.join(map(str, wanted))};\n"
        f"{stores}{handed_out}barrier.sync \t1;\ntilewright.role 0; tilewright.ready; tilewright.leave;\n"
        f"barrier.sync \t1; ld.shared.b8 %r7, [%r6+100];\n{roles}"
    )


def registers_by_warp(ptx, at_launch, warps):
    """What each warp holds in its role, having checked that it meets the barrier once and then ends."""
    table = int(re.search(r"mov.b64 roles, (\d+);", ptx)[1])
    paths = {0: re.search(r"^(.*barrier.*exit;)$", ptx, re.M)[1]}
    paths |= {int(role): code for role, code in re.findall(r"\$L(\d+):(.*?exit;)", ptx, re.S)}
    paths |= {int(role): code for role, code in re.findall(r"bra.uni not_(\d+);(.*?exit;)", ptx)}
    found = []
    for warp in range(warps):
        code = paths[0 if warp < 4 else 1 + (table >> 4 * (warp - 4) & 15)]
        assert code.count("barrier.sync") == 1 and code.count("setmaxnreg") <= 1
        change = re.search(r"setmaxnreg.(inc|dec)\S+ (\d+)", code)
        assert not change or (change[1] == "inc") == (int(change[2]) > at_launch)
        found.append(int(change[2]) if change else at_launch)
    return found


@pytest.mark.parametrize(
    ("states", "wanted", "at_launch", "expected"),
    [
        ([2, 2, 0, 1], [128, 128], 168, [208, 128]),
        ([0, 0, 0, 0, 1, 2, 3, 4], [216, 72, 72, 72], 168, [216, 216, 72]),
        ([0, 0, 0, 0, 2, 2, 4, 4, 3, 3, 1, 5], [176, 88, 72, 72], 128, [176, 176, 72, 88]),
        ([0, 0, 0, 0, 1, 1, 1, 1], [128, 168], 168, [208, 128, 168]),
    ],
    ids=["idle warps first", "idle warp last", "idle warps in two warpgroups", "none idle"],
)
def test_each_warpgroup_agrees_on_its_registers(states, wanted, at_launch, expected):
    ptx = with_direct_roles(kernel(states, wanted, at_launch))
    assert registers_by_warp(ptx, at_launch, 4 + len(states)) == [count for count in expected for _ in range(4)]
    assert not re.search(r"tilewright|st\.shared|ld\.shared", ptx)


def test_triton_s_protocol_stays_if_it_hands_out_anything_else():
    given = kernel([2, 2, 0, 1], [128, 128], 168, handed_out="st.shared.b64 [global_smem+64], %rd3;\n")
    assert with_direct_roles(given) == re.sub(r"tilewright\.\w+[^;]*;", "", given)


def test_a_jump_table_becomes_comparisons():
    table = "$T: .branchtargets\n$A,\n$B,\n$C;\nbrx.idx %r7, $T;"
    ptx = with_direct_roles(kernel([2, 2, 0, 1], [128, 128], 168) + table)
    assert re.findall(r"%r7, (\d); @taken bra.uni (\$\w)", ptx) == [("0", "$A"), ("1", "$B")]
    assert ptx.endswith("bra.uni $C; }")
