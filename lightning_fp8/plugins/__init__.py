"""Lightning plugins."""
