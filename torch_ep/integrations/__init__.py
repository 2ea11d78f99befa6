"""Hugging Face transformers and Torch-TensorRT. Each module needs the extra of its name."""
