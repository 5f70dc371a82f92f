"""The inputs on which a file is compared with its model."""
