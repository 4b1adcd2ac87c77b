"""The dense feed-forward layer: two products with an activation between them."""
