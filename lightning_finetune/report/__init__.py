"""report.html, made from plain values."""
