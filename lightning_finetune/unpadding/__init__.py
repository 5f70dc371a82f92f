"""Padding-free encoders."""
