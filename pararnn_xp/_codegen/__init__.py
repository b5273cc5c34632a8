"""Lowers a program to scalar or dense code, prints that for a target, and finds its arrays in memory."""
