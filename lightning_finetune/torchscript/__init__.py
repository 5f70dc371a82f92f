"""Access to torch.jit, and loading its archives for training."""
