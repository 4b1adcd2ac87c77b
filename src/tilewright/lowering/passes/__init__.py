"""What a call does round its products, on kernels that keep to a budget."""
