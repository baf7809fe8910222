"""Tables and plots of speed, size and convergence."""
