"""Finds PyTorch code that silently cuts the autograd graph."""

__version__ = "0.1.0"
