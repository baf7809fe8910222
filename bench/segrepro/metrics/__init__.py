"""Scores and intervals from pixel counts."""
