"""The tensor class, its layout, and the executor that runs what a rule decides."""
