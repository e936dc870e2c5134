"""The fingerprint of a data set, and the rules that derive a plan from it."""
