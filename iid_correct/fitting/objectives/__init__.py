"""What training minimizes, and how candidates are validated."""
