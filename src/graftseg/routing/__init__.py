"""Which experts take a scan, and which family a new expert joins."""
