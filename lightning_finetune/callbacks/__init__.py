"""Lightning adapters, one file per callback."""
