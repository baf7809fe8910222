"""The convolutions of `kernels.fast_path`."""
