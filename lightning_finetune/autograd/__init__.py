"""Parameters, inference tensors, gradients and penalties, on torch alone."""
