"""Runs the named benchmarks, or all of them: `make bench ARGS="calls consent"`.

Each is a module here with a `run(folder)` that prints what it measured. docs/performance.md holds the figures.
"""

import importlib
import sys
import tempfile
from pathlib import Path

names = sorted(path.stem for path in Path(__file__).parent.glob("*.py") if not path.name.startswith("_"))
if unknown := set(sys.argv[1:]) - set(names):
    sys.exit(f"no benchmark is called {', '.join(unknown)}; choose from {', '.join(names)}")
for name in sys.argv[1:] or names:
    print(f"\n== {name}", flush=True)
    with tempfile.TemporaryDirectory(prefix="grantgate-", ignore_cleanup_errors=True) as folder:
        importlib.import_module(f"tests.benchmarks.{name}").run(Path(folder))
