"""Importing this turns the cache off, so that a benchmark times what this checkout compiles."""

import os

os.environ["ORTBRIDGE_CACHE_DIR"] = "off"
