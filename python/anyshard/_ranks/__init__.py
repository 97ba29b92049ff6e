"""Groups of ranks: how they start and meet, and the calls that they make."""
