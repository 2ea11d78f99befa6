"""Expert parallelism for whole models. The public names are exported by `torch_ep`."""
