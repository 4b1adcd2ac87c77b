"""Device code.

Only the Hopper kernel gives its warps roles, and only it has mbarriers; `hopper/kernel.py` lists both. In every other
kernel all warps of a CTA run the same code. Only in a product do the CTAs of one launch wait for each other.
"""
