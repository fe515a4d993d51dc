"""Loading a model, and describing its input, output and weights."""
