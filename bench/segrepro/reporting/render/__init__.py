"""Output formats: Markdown, LaTeX and HTML."""
