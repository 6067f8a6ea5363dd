"""What the head keeps on disk: the ledger, run folders and secret values."""
