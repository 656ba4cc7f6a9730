"""Callers' images: from base64 or a URL to a checked file, and from that to upright pixels."""
