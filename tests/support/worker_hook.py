"""Hands a home's worker to the fork server, since almost every test starts one, from one process or another.

Python loads this as `sitecustomize`, from the folder of the server's socket, which is on each host's PYTHONPATH.
"""

import os
import sys

if "grantgate-worker" in sys.orig_argv:
    import launcher

    credentials = int(sys.orig_argv[-1])
    address = os.path.join(os.path.dirname(__file__), "socket")
    launcher.stand_in(address, sys.orig_argv[sys.orig_argv.index("-c") :], credentials)
