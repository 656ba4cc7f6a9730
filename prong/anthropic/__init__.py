"""Anthropic's routes, each a translation to and from a chat."""
