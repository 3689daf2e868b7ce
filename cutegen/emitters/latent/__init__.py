"""Dense and sparse attention on a latent (MLA) cache, and the kernels that write and read it."""
