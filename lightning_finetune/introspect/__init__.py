"""Reading Python itself: nested values, signatures, and the line of the user's code."""
