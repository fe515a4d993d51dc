"""Numerical routines on tensors, independent of images and models."""
