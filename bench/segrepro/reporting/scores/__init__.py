"""The details of one evaluation, and comparisons of two."""
