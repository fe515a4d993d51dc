"""Results on stdout, as text or as one JSON object."""
