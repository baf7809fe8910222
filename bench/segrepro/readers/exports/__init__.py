"""Readers of annotation tools' exports."""
