"""Pure functions from an op's shapes and a topology to its `Plan`. They need no GPU, and see no tensor."""
