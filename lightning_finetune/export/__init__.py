"""Export routes, their verification, and the model folder."""
