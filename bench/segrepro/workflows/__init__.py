"""What each command and Python function does, from a request to a result."""
