"""A paper's tables, figures and claims."""
