"""`prong serve`: the OpenAI routes on an HTTP server."""
