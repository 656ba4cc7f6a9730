"""Requests in, choices out."""
