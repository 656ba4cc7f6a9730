"""Prong: a serverless LLM worker on its own engine."""
