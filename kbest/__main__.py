import sys

from kbest.cli import main

sys.exit(main())
