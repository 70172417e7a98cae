"""Measurements of time and memory, most of them beside other runtimes."""
