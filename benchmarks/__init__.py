"""Each benchmark measures fetchml beside a peer, or beside itself, in one run."""
