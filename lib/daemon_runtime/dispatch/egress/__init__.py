"""The one way out of the sandbox. It runs outside, in the dispatcher's process.

with closing(Egress(decide, model_access(environ, claude), environ)) as egress:
    for port in egress.ports:
        egress.serve(port, listener_on_the_sandboxes_loopback(port))
    start_agent(env=egress.variables(its_variables))
"""

from daemon_runtime.dispatch.egress.model import ModelAccess, model_access
from daemon_runtime.dispatch.egress.server import Egress

__all__ = ["Egress", "ModelAccess", "model_access"]
