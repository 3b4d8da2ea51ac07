from tests.support.host import Host

# The faults are aimed at the processes themselves.
Host.forks = False
