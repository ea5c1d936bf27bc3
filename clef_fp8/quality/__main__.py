import sys

from clef_fp8.cli.compare_models import main

sys.exit(main())
