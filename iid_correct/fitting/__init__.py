"""Objectives, the training loop, the layer search and bias calibration."""
