"""A policy and its episodes, over a socket. See docs/remote.md."""
