"""Turns definitions into jobs, and runs them."""
