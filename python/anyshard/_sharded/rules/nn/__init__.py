"""Rules for the layers and losses of `torch.nn.functional`."""
