"""The autobatching policy server."""
