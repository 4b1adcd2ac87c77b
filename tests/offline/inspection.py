"""What is wrong with a compiled kernel. This runs in a process where Triton compiles, and does not interpret."""

import contextlib
import functools
import hashlib
import io
import re
from pathlib import Path

import triton
from recipes import example_recipe
from triton.compiler.compiler import make_backend
from triton.runtime.cache import get_cache_manager

from tilewright.lowering.recorder import Recorder
from tilewright.runtime import cuda_launcher
from tilewright.runtime.compiler import compile_variant, variant_of

_LOG = "ptxas.log"
_PTX_FLOAT_ATOMIC = r"\b(?:atom|red|cp\.reduce)\.[\w.:]*\.b?f(?:16|32|64)\w*|\bcp\.reduce\.async\.bulk\.tensor"
_PTX_LOOSE_FP8_PAIR = r"cvt\.rn\.satfinite\.e\dm\dx2\.\w+\s+%"
_AMD_FLOAT_ATOMIC = r"\b\w+_atomic_\w*f(?:16|32|64)\b"


def defects_of_plan(plan, traced=False):
    launches = example_recipe(plan).launches
    assert launches
    if traced:
        launches = [Recorder().instrument(launch, plan.device) for launch in launches]
    return [defect for launch in launches for defect in defects_of_launch(launch, plan.device)]


def defects_of_preparing(plan, sms):
    """Those of the kernels ahead of the product."""
    launches = [each for each in example_recipe(plan, sms).launches if not each.kernel.__name__.endswith("gemm")]
    assert launches
    return [defect for launch in launches for defect in defects_of_launch(launch, plan.device)]


def layouts_of_codes(plan):
    """The kinds of layout in which the product reads a step's 4-bit codes from shared memory.

    Triton makes it a `linear` one only if it has moved the change to the tensor cores' layout ahead of the decoding.
    """
    (launch,) = [each for each in example_recipe(plan).launches if each.kernel.__name__.endswith("gemm")]
    code = _compile(variant_of(launch, plan.device))[0].asm["ttgir"]
    return sorted(
        set(re.findall(rf"local_load .* -> tensor<(?:1x)*{plan.tile.n}x{plan.tile.k // 2}xi8, #([a-z]+)", code))
    )


def defects_of_launch(launch, device):
    compiled, log = _compile(variant_of(launch, device))
    defects = [*_nvidia_defects(launch, compiled, log)] if device.capability else [*_amd_defects(compiled)]
    if compiled.metadata.num_warps * device.warp_size > 1024:
        defects.append(f"has {compiled.metadata.num_warps} warps, which is over 1,024 threads")
    if compiled.metadata.shared > device.shared_bytes:
        defects.append(f"needs {compiled.metadata.shared} bytes of shared memory, of {device.shared_bytes}")
    return [f"{compiled.name}: {defect}" for defect in defects]


def wgmmas_accumulate(plan):
    """For each WGMMA in the product's code, whether it adds to its accumulator or starts afresh."""
    (launch,) = [each for each in example_recipe(plan).launches if each.kernel.__name__.endswith("gemm")]
    ptx = _compile(variant_of(launch, plan.device))[0].asm["ptx"]
    false = set(re.findall(r"mov\.pred\s+(%p\d+), 0;", ptx)) | {"0"}
    return [flag not in false for flag in re.findall(r"wgmma\.mma_async.*%rd\d+, (%p\d+|\d), 1, 1", ptx)]


def operands_written_in_flight(plan):
    """The instructions of a decoding mainloop that write a register which an unfinished WGMMA reads.

    Nothing in the source forbids that, so it rests on ptxas.
    """
    (launch,) = [each for each in example_recipe(plan).launches if each.kernel.__name__.endswith("gemm")]
    lines = _compile(variant_of(launch, plan.device))[0].asm["sass"].splitlines()
    places = [number for number, line in enumerate(lines) if "HGMMA" in line]
    labels = {line[:-1]: number for number, line in enumerate(lines[: places[0]]) if line.endswith(":")}
    jumps = (
        (labels.get(line.rstrip("; ").split()[-1]), end)
        for end, line in enumerate(lines)
        if " BRA " in line.expandtabs(1)
    )
    loop = next(lines[start:end] for start, end in jumps if start is not None and end > places[-1])
    groups, found = [set()], []
    for line in loop * 2:
        if product := re.search(r"HGMMA\S+ R\d+, R(\d+)", line):
            groups[-1].update(range(int(product[1]), int(product[1]) + 4))
            groups += [set()] * ("gsb0" in line)
        elif wait := re.search(r"DEPBAR.LE gsb0, 0x(\d)", line):
            groups = groups[-1 - int(wait[1]) :]
        elif write := re.search(r"\b([A-Z]\S+) R(\d+),", line):
            width = 4 if ".128" in write[1] else 2 if ".64" in write[1] or "WIDE" in write[1] else 1
            found += [line] * any(int(write[2]) + each in group for group in groups for each in range(width))
    assert len(groups) > 1, "no product stays in flight"
    return found


@functools.cache
def _compile(variant):
    """The kernel, and what `ptxas -v` said, which is kept in Triton's cache too.

    Triton runs ptxas, as the binary and its flags differ between releases.
    """
    with triton.knobs.nvidia.scope(), contextlib.redirect_stdout(io.StringIO()) as log:
        triton.knobs.nvidia.dump_ptxas_log = True
        compiled = compile_variant(variant)
        if "ptx" not in compiled.asm:
            return compiled, ""
        ptx, target = compiled.asm["ptx"], compiled.metadata.target
        # Triton's hash of a kernel covers ptxas's version and flags.
        cache = get_cache_manager(hashlib.sha256(f"{compiled.hash}{ptx}".encode()).hexdigest())
        if not cache.get_file(_LOG):
            if not log.getvalue():  # the kernel came from Triton's cache
                make_backend(target).make_cubin(ptx, {}, compiled.metadata, target.arch)
            cache.put(log.getvalue(), _LOG)
    return compiled, Path(cache.get_file(_LOG)).read_text()


def _nvidia_defects(launch, compiled, log):
    spills = re.findall(r"(\d+) bytes spill stores", log)
    assert spills, f"ptxas reported no spill count: {log}"
    if spilled := sum(map(int, spills)):
        yield f"spills {spilled} bytes"
    # Serialised WGMMAs, and a register reallocation that is ignored, show nowhere else.
    yield from re.findall(r"Potential Performance Loss.*", log)
    for instruction in set(re.findall(_PTX_FLOAT_ATOMIC, compiled.asm["ptx"])):
        yield f"has a floating-point atomic, {instruction}"
    if re.search(_PTX_LOOSE_FP8_PAIR, compiled.asm["ptx"]):
        yield "rounds to FP8 in pairs, which ptxas 12.8 can read before they are written"
    config = getattr(launch.arguments[-1], "value", None)
    if getattr(config, "merges_panels", False) and f".m64n{config.tile_n}k" not in compiled.asm["ptx"]:
        yield "multiplies its panels apart"
    if getattr(config, "worker_warps", None) and not config.collective and "barrier.sync \t1" in compiled.asm["ptx"]:
        yield "leaves its warps' roles to Triton's slower protocol"
    passed = [cuda_launcher._size_of(parameter) for parameter in cuda_launcher.parameters_of(launch)]
    if passed != (declared := cuda_launcher._declared_sizes(compiled)):
        yield f"declares parameters of sizes {declared}, and the launcher passes {passed}"


def _amd_defects(compiled):
    assembly = compiled.asm["amdgcn"]
    if spilled := int(re.search(r"\.vgpr_spill_count:\s*(\d+)", assembly)[1]):
        yield f"spills {spilled} registers"
    for instruction in set(re.findall(_AMD_FLOAT_ATOMIC, assembly)):
        yield f"has a floating-point atomic, {instruction}"
