"""The commands of `python -m torch_ep`. Nothing here is for import."""
