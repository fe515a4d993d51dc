"""The methods that learn concepts without labels."""
