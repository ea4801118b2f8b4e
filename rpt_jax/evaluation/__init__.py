"""Held-out accuracy and its intervals."""
