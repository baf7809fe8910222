"""Finding, decoding and hashing files."""
