"""Scripting and tracing, and what a trace shows of the model's Python."""
