"""Lightning adapters, one file per callback."""

# First of all, so that it sees which of Lightning's two packages the program itself has imported.
