"""Ranking concepts by how likely they are to be shortcuts."""
