"""Compares configs over seeds. It reads only run directories."""
