"""The project directory that the commands share, and the operations on it."""
