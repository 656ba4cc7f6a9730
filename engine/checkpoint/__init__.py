"""Finds a model's files, and reads their JSON and their tensors."""
