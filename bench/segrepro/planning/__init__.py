"""Turns resolved runs into jobs with content-hashed keys."""
