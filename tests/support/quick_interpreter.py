"""Make Triton's interpreter faster, by remembering what it works out about a type at every operation."""

import triton.language as tl
from triton.runtime import interpreter


def remember_types():
    make_tensor, make_block_type, numpy_dtype = tl.tensor.__init__, tl.block_type.__init__, interpreter._get_np_dtype
    tensors, block_types, numpy_dtypes = {}, {}, {}

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def block_type(self, element_ty, shape):
        key = (element_ty.name, *[getattr(size, "value", size) for size in shape])
        if key not in block_types:
            make_block_type(self, element_ty, shape)
            block_types[key] = dict(vars(self))
        vars(self).update(block_types[key], element_ty=element_ty)

    def known_numpy_dtype(type):
        if type.name not in numpy_dtypes:
            numpy_dtypes[type.name] = numpy_dtype(type)
        return numpy_dtypes[type.name]

    tl.tensor.__init__, tl.block_type.__init__, interpreter._get_np_dtype = tensor, block_type, known_numpy_dtype
