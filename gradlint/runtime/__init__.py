"""Watches a real run. The only package that imports torch, and never from this file."""
