"""At every start on a GPU, the model's own kernels are compared with plain torch. `parts.py` runs the comparisons."""
