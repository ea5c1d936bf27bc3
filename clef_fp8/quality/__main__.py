import sys

from clef_fp8.quality.cli import main

sys.exit(main())
