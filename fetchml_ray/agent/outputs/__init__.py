"""What a job has made: listing it, judging its saves, and moving it to and from the head."""
