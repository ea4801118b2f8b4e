"""One function per command. Together they are also the Python API."""
