"""One parser for each tool whose files hold metrics."""
