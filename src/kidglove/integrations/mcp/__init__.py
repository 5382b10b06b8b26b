"""`kidglove mcp`: one sandbox's tools, served over the Model Context Protocol."""
