import sys

from rankguard.launcher.cli import main

sys.exit(main())
