import sys

from grantgate.main import main

sys.exit(main())
