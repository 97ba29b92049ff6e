"""Rules that read or write by index."""
