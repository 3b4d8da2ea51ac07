import sys

from parquet_mcp.main import main

sys.exit(main())
