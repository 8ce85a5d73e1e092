"""What lies behind the command line, `explain` and `verify`."""
