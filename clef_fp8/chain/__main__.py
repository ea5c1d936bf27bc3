import sys

from clef_fp8.chain.cli import main

sys.exit(main())
