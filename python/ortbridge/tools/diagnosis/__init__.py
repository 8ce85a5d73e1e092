"""`explain`, `verify` and `doctor`: what ran where, why a number is off, and what is installed."""
