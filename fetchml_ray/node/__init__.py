"""Module paths that jobs still use if they were started by release 0.1.0 and run through an upgrade."""
