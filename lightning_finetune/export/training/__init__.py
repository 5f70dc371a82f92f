"""What the Export callback takes from a fit: an example, and the best weights."""
