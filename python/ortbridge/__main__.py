import sys

from ortbridge.cli import main

sys.exit(main())
