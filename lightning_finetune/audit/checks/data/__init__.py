"""Checks of the rows that a loop is fed."""
