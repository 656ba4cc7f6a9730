"""Running one job, for every interface."""
