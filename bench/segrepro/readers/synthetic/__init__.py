"""The generated datasets of the demo profile."""
