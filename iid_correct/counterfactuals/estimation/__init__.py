"""Estimation of an artifact from the images that contain it."""
