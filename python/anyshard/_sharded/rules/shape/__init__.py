"""Rules that view, join or rearrange a tensor."""
