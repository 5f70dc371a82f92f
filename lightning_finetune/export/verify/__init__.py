"""Whether a file is proven to compute what its model does."""
