"""Pairs of the same image without and with a shortcut."""
