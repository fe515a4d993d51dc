"""The data and model of the paper's chess experiment."""
