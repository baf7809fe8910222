"""Where jobs run: local worker processes, Slurm or torchrun."""
