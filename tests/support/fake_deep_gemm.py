"""A stand-in for the module `deep_gemm` of sgl-deep-gemm 0.1.4.post1, which computes in torch.

It has that release's signatures, and refuses the dtypes and layouts that its Hopper kernels refuse. It also refuses
scales of `a` that the real one would transpose on each call.
"""

import torch

__version__ = "0.1.4.post1"
ALIGNMENT = BLOCK = 128
launches = []
"""Each call's function, `compiled_dims`, and whether dependent launch was on."""
_pdl = False


def set_pdl(on):
    global _pdl
    assert isinstance(on, bool)
    _pdl = on


def get_mk_alignment_for_contiguous_layout():
    return ALIGNMENT


def bf16_gemm_nt(a, b, d, c=None, compiled_dims=""):
    _dense(*_bf16(a, b, 2, 2), d, c)
    launches.append(("bf16 dense", compiled_dims, _pdl))


def fp8_gemm_nt(a, b, d, c=None, recipe=None, recipe_a=None, recipe_b=None, compiled_dims="", disable_ue8m0_cast=False):
    assert recipe is recipe_a is recipe_b is None
    _dense(*_fp8(a, b, 2, 2), d, c)
    launches.append(("fp8 dense", compiled_dims, _pdl))


def m_grouped_bf16_gemm_nt_contiguous(a, b, d, grouped_layout, compiled_dims="nk"):
    assert a.shape[-1] % 64 == 0
    _contiguous(*_bf16(a, b, 2, 3), d, grouped_layout)
    launches.append(("bf16 grouped", compiled_dims, _pdl))


def m_grouped_fp8_gemm_nt_contiguous(
    a, b, d, grouped_layout, recipe=None, recipe_a=None, recipe_b=None, compiled_dims="nk"
):
    assert recipe is recipe_a is recipe_b is None
    _contiguous(*_fp8(a, b, 2, 3), d, grouped_layout)
    launches.append(("fp8 grouped", compiled_dims, _pdl))


def m_grouped_bf16_gemm_nt_masked(a, b, d, masked_m, expected_m, compiled_dims="nk"):
    assert a.shape[-1] % 64 == 0
    _masked(*_bf16(a, b, 3, 3), d, masked_m, expected_m)
    launches.append(("bf16 masked", compiled_dims, _pdl))


def m_grouped_fp8_fp4_gemm_nt_masked(
    a, b, d, masked_m, expected_m, recipe=None, recipe_a=None, recipe_b=None, compiled_dims="nk"
):
    assert recipe is recipe_a is recipe_b is None
    _masked(*_fp8(a, b, 3, 3), d, masked_m, expected_m)
    launches.append(("fp8 masked", compiled_dims, _pdl))


def _dense(a, b, d, c):
    assert c is None
    _matrix(d, torch.bfloat16, 2).copy_(a @ b.T)


def _contiguous(a, b, d, grouped_layout):
    """A tile's first row names its group, and -1 leaves the tile out."""
    assert _matrix(d, torch.bfloat16, 2).shape == (len(a), b.shape[1])
    assert grouped_layout.dtype == torch.int32 and grouped_layout.is_contiguous() and grouped_layout.shape == (len(a),)
    for start in range(0, len(a), ALIGNMENT):
        if (group := int(grouped_layout[start])) >= 0:
            d[start : start + ALIGNMENT] = a[start : start + ALIGNMENT] @ b[group].T


def _masked(a, b, d, masked_m, expected_m):
    assert _matrix(d, torch.bfloat16, 3).shape == (*a.shape[:2], b.shape[1]) and len(a) == len(b) == len(masked_m)
    assert masked_m.dtype == torch.int32 and masked_m.is_contiguous() and type(expected_m) is int and expected_m > 0
    for group, rows in enumerate(masked_m.tolist()):
        d[group, :rows] = a[group, :rows] @ b[group].T


def _matrix(tensor, dtype, dims):
    assert (tensor.dtype, tensor.dim(), tensor.stride(-1)) == (dtype, dims, 1)
    assert tensor.stride(-2) * dtype.itemsize % 16 == 0
    assert dims == 2 or tensor.stride(0) == tensor.shape[1] * tensor.shape[2]
    return tensor


def _bf16(a, b, a_dims, b_dims):
    return _matrix(a, torch.bfloat16, a_dims).float(), _matrix(b, torch.bfloat16, b_dims).float()


def _fp8(a, b, a_dims, b_dims):
    assert type(a) is type(b) is tuple
    (a, scale_a), (b, scale_b) = a, b
    (m, k), n = a.shape[-2:], b.shape[-2]
    assert scale_a.dtype == scale_b.dtype == torch.float32
    assert scale_a.shape == (*a.shape[:-1], k // BLOCK) and scale_b.shape == (*b.shape[:-2], -(-n // BLOCK), k // BLOCK)
    pitch = -(-m // 4) * 4
    assert scale_a.stride() == (pitch * (k // BLOCK), 1, pitch)[-a_dims:] and scale_b.is_contiguous()
    by_row = scale_b.repeat_interleave(BLOCK, -2)[..., :n, :]
    return (
        _matrix(values, torch.float8_e4m3fn, dims).float() * scale.repeat_interleave(BLOCK, -1)
        for values, scale, dims in ((a, scale_a, a_dims), (b, by_row, b_dims))
    )
