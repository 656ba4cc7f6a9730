"""Drafts from a smaller model, an EAGLE-3 head or an MTP head."""
