"""What a model's config says of its layers, and the kernels that those need. It needs no torch."""
