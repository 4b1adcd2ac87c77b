"""`tw.distributed.moe`: the expert layer, with its experts shared out among the ranks."""
