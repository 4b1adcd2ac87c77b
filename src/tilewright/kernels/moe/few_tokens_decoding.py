"""The two kernels of `few_tokens.py` for quantised experts, on the mainloop of `kernels/few_rows.py`.

As in the first of those files, `CONFIG.rows` counts rows of a weight, which the second calls lines.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.activations import activate, gated_value
from tilewright.kernels.arguments import Matrix
from tilewright.kernels.few_rows import (
    FEWEST_ROWS,
    RUN_BYTES,
    beside,
    by_quads,
    indices,
    multiply_lines,
    panels_at,
    run_of,
    sum_over_warps,
    unfolded,
)
from tilewright.kernels.hopper.pipeline import index_vectors
from tilewright.kernels.moe.few_tokens import load_bias, load_experts, place_of, store_results
from tilewright.kernels.passes.blocks import load_wide
from tilewright.kernels.pdl import pdl_wait


@gluon.jit
def total_of(terms, top):
    """The sums over the warps, as one row, and the numbers of the weights' rows that they are for."""
    total = sum_over_warps(terms)
    LAYOUT: gl.constexpr = total.type.layout
    return total, top + index_vectors(1, total.shape[1], LAYOUT)[1]


@gluon.jit
def decode_up(hidden, x, ids, weight, biases, gating, experts, units, CONFIG: gl.constexpr):
    """Write each slot's activation, as `project_up` does. All warps of a CTA share out the same lines."""
    if CONFIG.awaits_previous:
        pdl_wait()  # `decode_down` counts on this wait, which comes before it may start
    tokens = Matrix(x.base, 0, CONFIG.depth, 0, 0, x.row_stride, x.col_stride, None, None, None)
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        slot, top = place_of(unit, CONFIG)
        token = slot // CONFIG.top_k
        expert = load_experts(ids, token, slot % CONFIG.top_k, experts, CONFIG)
        if expert >= 0:
            panels, copies = panels_at(top, CONFIG.height, CONFIG.rows, CONFIG), token + indices(1, FEWEST_ROWS) * 0
            parts = multiply_lines(
                weight, (token * 0, expert), panels, tokens, copies, indices(0, CONFIG.team), False, CONFIG
            )
            preacts = ()
            for p in gl.static_range(len(parts)):
                total, rows = total_of(unfolded(parts[p], CONFIG), top)
                if biases[p].base is not None:
                    total += load_bias(biases[p], expert, rows, rows < CONFIG.height, CONFIG)
                preacts = preacts + (total,)
            values = gated_value(*preacts, gating, CONFIG) if CONFIG.gated else activate(preacts[0], CONFIG)
            store_results(hidden, slot, rows, values, CONFIG)


@gluon.jit
def decode_down(out, hidden, ids, shares, weight, bias, experts, units, CONFIG: gl.constexpr):
    """Write each token's weighted sum over its experts, with a team of warps for each. It must follow `decode_up`."""
    WARPS: gl.constexpr = gl.num_warps()
    ROWS: gl.constexpr = CONFIG.rows
    vectors = Matrix(hidden, 0, CONFIG.depth, 0, 0, CONFIG.depth, None, None, None, None)
    warps = indices(0, WARPS)
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        token, top = place_of(unit, CONFIG)
        panels = panels_at(top, 0, CONFIG.rows, CONFIG)
        total = gl.zeros([WARPS, ROWS * CONFIG.fold, FEWEST_ROWS], gl.float32, by_quads(WARPS, 2))
        for first in range(0, CONFIG.top_k, WARPS // CONFIG.team):
            choices = first + warps // CONFIG.team
            expert = load_experts(ids, token, choices, experts, CONFIG)
            routed = expert >= 0
            share = load_wide(shares, token, choices, routed)
            copies = token * CONFIG.top_k + choices + indices(1, FEWEST_ROWS) * 0
            members = (token * 0, gl.maximum(expert, 0))
            # A dropped choice has its place past the end of the lines, where nothing is loaded.
            places = gl.where(routed, warps % CONFIG.team, gl.cdiv(CONFIG.depth, RUN_BYTES))
            (parts,) = multiply_lines(weight, members, panels, vectors, copies, places, CONFIG.awaits_previous, CONFIG)
            sums = gl.convert_layout(parts, by_quads(WARPS, 2), assert_trivial=True)
            if bias.base is not None:
                is_first = routed & (run_of(places, ROWS * CONFIG.fold, CONFIG) == 0)
                sums += beside(load_bias(bias, expert, panels[0], is_first, CONFIG), 2)
            total = gl.where(beside(routed, 2), gl.fma(beside(share, 2), sums, total), total)
        values, rows = total_of(unfolded(total, CONFIG), top)
        store_results(out, token, rows, values, CONFIG)
