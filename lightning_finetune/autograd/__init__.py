"""On torch alone: parameters, inference tensors and penalties, and the means to watch a step and read its graph."""
