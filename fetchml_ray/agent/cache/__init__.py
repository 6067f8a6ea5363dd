"""What a node keeps from job to job."""
