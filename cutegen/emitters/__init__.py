"""From a spec to CUDA source and its binding: one package per family, and what they share."""
