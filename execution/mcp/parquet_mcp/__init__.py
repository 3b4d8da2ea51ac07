"""An MCP server over Parquet files that enforces grants itself."""
