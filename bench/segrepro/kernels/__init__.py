"""Fast forms of the costly operations."""
