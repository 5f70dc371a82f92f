"""The model that is being exported: private copies of it, how it is called, and its answers."""
