"""`tw.enable`: our kernels beneath torch's own operators."""
