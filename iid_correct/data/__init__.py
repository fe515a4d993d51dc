"""Image files and datasets, converted to pixels and labels."""
