"""Definitions of models, datasets, recipes and papers."""
