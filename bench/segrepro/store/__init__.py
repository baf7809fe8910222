"""Finished work on disk, one folder per job."""
