"""What a call does round its products: casts, copies, sums, and the gradients of activations.

torch's kernels take as many SMs as they like, so under a budget ours do this work. `choice.passes_for` picks.
"""
