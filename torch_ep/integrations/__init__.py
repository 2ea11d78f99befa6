"""Hugging Face transformers, torchtitan and Torch-TensorRT. Each module needs the extra of its name."""
