"""How a job turns drawn tokens into choices."""
