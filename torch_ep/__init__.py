"""Expert parallelism for mixture-of-experts models as ordinary PyTorch ops."""
