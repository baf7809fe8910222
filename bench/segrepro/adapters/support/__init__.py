"""What adapters share: building, weights, resizing and verification."""
