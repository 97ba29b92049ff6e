"""Rules that make, fill, cast or describe a tensor."""
