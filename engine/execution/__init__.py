"""Runs a step's plan on the device."""
