"""File reading, splits and DataModules."""
