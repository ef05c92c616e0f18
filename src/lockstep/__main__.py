import sys

from lockstep.api.cli.main import main

sys.exit(main())
