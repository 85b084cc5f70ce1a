import sys

from rankguard.cli.main import main

sys.exit(main())
