"""Dataset formats, and the one decoder of images and masks."""
