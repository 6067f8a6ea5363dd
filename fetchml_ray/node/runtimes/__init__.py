"""Starting and ending a job's processes."""
