"""The public calls, one module each, and the steps that they share."""
