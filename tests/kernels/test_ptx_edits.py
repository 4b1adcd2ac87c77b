"""The edits of PTX placeholders: what they write, and that they refuse code which they do not know."""

import re

import pytest

from tilewright.runtime.ptx_edits import edited

LOAD = "@%p1 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%r1], [%rd1, {%r2}], [%r3];"


def kernel(placeholder, code):
    return (
        f".param .align 64 .b8 map_0[128]\n// %bb.0:\n\ttilewright.{placeholder}; // %r9\n\t{code}\n\ttilewright.end;\n"
    )


def panel(width, sums, b):
    products = "".join(
        f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.bf16.bf16 {{{sums}}}, %rd{k}, %rd{b}{k}, 1;\n" for k in (1, 2)
    )
    return f"wgmma.fence.sync.aligned;\n{products}wgmma.commit_group.sync.aligned;\n"


def test_other_kernels_are_left_alone():
    assert edited(f"// %bb.0:\n{LOAD}") == f"// %bb.0:\n{LOAD}"


def test_a_multicast_keeps_the_load_s_operands_and_adds_the_mask():
    ptx = edited(kernel("multicast %rs1", LOAD))
    assert LOAD.replace("bytes", "bytes.multicast::cluster").replace("];", "], %rs1;") in ptx
    assert "tilewright" not in ptx
    assert "mov.b64 map, map_0;" in ptx


def test_a_prefetch_names_neither_the_buffer_nor_the_barrier():
    ptx = edited(kernel("prefetch", LOAD))
    assert "@%p1 cp.async.bulk.prefetch.tensor.2d.L2.global [%rd1, {%r2}];" in ptx
    assert "%r3" not in ptx


def test_one_thread_initialises_all_barriers_after_their_addresses_are_known():
    steps = (
        f"add.s32 %r{n}, %r0, {8 * n};\n@%p1 mbarrier.init.shared::cta.b64 [%r{n}], 1;\nbar.sync 0;" for n in (1, 2)
    )
    ptx = edited(kernel("initialise %r7", "\n".join(steps)))
    assert [line.strip() for line in ptx[ptx.index("add.s32") :].splitlines() if line.strip()] == [
        "add.s32 %r1, %r0, 8;",
        "add.s32 %r2, %r0, 16;",
        "{",
        "@!%p1 bra initialised;",
        "mbarrier.init.shared::cta.b64 [%r1], %r7;",
        "mbarrier.init.shared::cta.b64 [%r2], %r7;",
        "initialised:",
        "}",
    ]


def test_a_barrier_expects_the_bytes_in_a_register():
    ptx = edited(kernel("expect %r7", "@%p1 mbarrier.arrive.expect_tx.shared.b64 _, [%r3], 16;"))
    assert "@%p1 mbarrier.arrive.expect_tx.shared.b64 _, [%r3], %r7;" in ptx


def test_disjoint_copies_have_no_barrier_between_them():
    assert "copy;\n\ncopy;" in edited(kernel("disjoint", "copy;\nbar.sync 3, 128;\ncopy;"))


def test_by_warps_each_warp_s_first_lane_arrives_and_none_waits():
    ptx = edited(kernel("by_warps %r9", "bar.sync 0, 256;\n@%p1 mbarrier.arrive.shared::cta.b64 _, [%r3];"))
    assert "bar.sync" not in ptx and "%p1" not in ptx and "%laneid" in ptx
    assert "arrives, %r9, 0, arrives; @arrives mbarrier.arrive.shared::cta.b64 _, [%r3];" in ptx


def test_merged_panels_take_the_first_one_s_descriptors_and_wait_once():
    waits = "// wait for regs: %r1,%r2\nwgmma.wait_group.sync.aligned 2;\n" * 2
    ptx = edited(kernel("merge", panel(32, "%r1,%r2", 1) + panel(32, "%r3,%r4", 2) + waits))
    assert [line.strip() for line in ptx.splitlines() if "wgmma" in line] == [
        "wgmma.fence.sync.aligned;",
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%r1,%r2,%r3,%r4}, %rd1, %rd11, 1;",
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%r1,%r2,%r3,%r4}, %rd2, %rd12, 1;",
        "wgmma.commit_group.sync.aligned;",
        "wgmma.wait_group.sync.aligned 1;",
    ]


def test_each_64_rows_of_a_tall_accumulator_are_merged_by_themselves():
    def tall(width, upper, lower, b):
        return panel(width, upper, b).replace("wgmma.commit_group.sync.aligned;", "") + panel(width, lower, b)

    ptx = edited(kernel("merge", tall(32, "%r1", "%r2", 1) + tall(32, "%r3", "%r4", 2)))
    assert re.findall(r"m64n(\d+)\S+ \{(\S+)\}", ptx) == [("64", "%r1,%r3")] * 2 + [("64", "%r2,%r4")] * 2


def test_panels_stay_apart_if_a_product_follows_the_last_commit():
    code = panel(32, "%r1", 1) + panel(32, "%r2", 2) + panel(32, "%r3", 3).replace("wgmma.commit_group", "wgmma.fence")
    assert code in edited(kernel("merge", code))


@pytest.mark.parametrize(
    ("placeholder", "code"),
    [
        ("multicast %rs1", "ret;"),
        ("prefetch", f"@%p2 bra $L__BB0_2;\n{LOAD}"),
    ],
    ids=["no load", "a branch"],
)
def test_unknown_code_is_refused(placeholder, code):
    with pytest.raises(RuntimeError, match="use backend='triton'"):
        edited(kernel(placeholder, code))


@pytest.mark.parametrize(
    "first",
    [panel(32, "%r1", 1) + "mov.b32 %r5, %r1;", panel(32, "%r1", 1).replace("{%r1}, %rd2", "{%r7}, %rd2")],
    ids=["copied", "renamed"],
)
def test_panels_whose_accumulators_move_stay_apart(first):
    code = first + panel(32, "%r3", 2)
    assert code in edited(kernel("merge", code))
