"""A/B comparison of the original and the corrected model."""
