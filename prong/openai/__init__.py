"""OpenAI's routes, each a translation to and from the native job."""
