"""Learning algorithms and their maths. No asyncio and no sockets."""
