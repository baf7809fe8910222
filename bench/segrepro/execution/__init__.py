"""Runs planned jobs, and records how each one ended."""
