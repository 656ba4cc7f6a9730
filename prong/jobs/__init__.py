"""A job's schema, and reading one."""
